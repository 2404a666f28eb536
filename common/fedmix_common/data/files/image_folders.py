"""A folder of images, labelled by their folders or by a table that names them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmix_common.data.files.listing import held_out_files, list_tables, part_in, part_of
from fedmix_common.data.files.pictures import Pictures
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import Named, RawDataset, Request
from fedmix_common.data.files.spellings import check_spellings
from fedmix_common.data.names import absent, listed
from fedmix_common.errors import InputError

_Folders = tuple[str, ...]
_DATE = re.compile(r"(19|20)\d\d([-_]?\d\d){0,2}")


def read_images(root: Path, files: list[Path], request: Request) -> RawDataset:
    def read() -> Iterator[tuple[str, bytes]]:
        return ((str(file), file.read_bytes()) for file in files)

    paths = [file.relative_to(root).parts[:-1] for file in files]
    part_folders = _part_folders(paths)
    parts = [part_folders.get(path[0]) if path else None for path in paths]
    held_out = held_out_files(root, files, parts) if root.is_dir() else None
    dataset = RawDataset(
        Pictures(len(files), read, request.data.bit_depth),
        None,
        [1] * len(files),
        is_test=np.array(held_out) if held_out else None,
    )
    if not request.labelled:
        return dataset
    is_vehicle = [[*map(str.lower, path)] == ["train"] for path in paths]
    places = [
        path[1:] if part and not (vehicle and not held_out) else path
        for path, part, vehicle in zip(paths, parts, is_vehicle, strict=True)
    ]
    by_folder = request.data.class_level and not request.is_regression
    if not by_folder and (tables := list_tables(root, part_folders)):
        from fedmix_common.data.files.image_tables import labelled_by_table

        tops = Named.of(place[0] if place else "" for place in places)
        if labelled := labelled_by_table(dataset, root, files, tables, tops, request):
            return labelled
    if request.is_regression:
        raise InputError(
            f"Regression needs a number for each image. Put a CSV in {root} with a column of file "
            "names and one of numbers."
        )
    return replace(dataset, labels=_labels(root, files, places, parts, request))


def _part_folders(paths: list[_Folders]) -> dict[str, str]:
    """The top folders that are parts. `dev` and `seg_train` are only if they share classes."""
    inside = _subfolders(paths)
    words = {top: "validation" if top.lower() == "dev" else part_in(top) for top in inside}
    parts = {top: part for top, part in words.items() if part}
    if len(parts) == len(inside) and len(set(parts.values())) > 1 and _shared(inside):
        return parts
    return {top: part for top in inside if (part := part_of(top))}


def _labels(
    root: Path, files: list[Path], places: list[_Folders], parts: list[str | None], request: Request
) -> Named:
    level = request.data.class_level or 1
    spelled = defaultdict(set)
    for file, place, part in zip(files, places, parts, strict=True):
        if len(place) < level:
            raise InputError(
                f"{file} is in no class's folder. Lay images out as {'FOLDER/' * (level - 1)}"
                "CLASS/image.png, or put a CSV beside them with a column of file names and one "
                "of labels."
            )
        spelled[part].add(place[level - 1])
    for names in spelled.values():
        check_spellings(list(names), str(root), request)
    if not request.data.class_level:
        _refuse_folders_above_classes(root, _subfolders(places), request)
    return Named.of((place[level - 1] for place in places), request.data.spellings)


def _refuse_folders_above_classes(
    root: Path, inside: dict[str, set[str]], request: Request
) -> None:
    if not absent(list(inside), request.classes):
        return
    if len(inside) == 1 and len(*inside.values()) > 1:
        raise InputError(
            f"All images in {root} are in subfolders of {listed(inside)}. If those are the "
            "classes, give that folder's path. If it is one class, set data.class_level=1."
        )
    shared = [name for name in _shared(inside) if not _DATE.fullmatch(name)]
    if len(shared) > 1:
        raise UnsettledError(
            f"The folders {listed(inside)} in {root} hold the same subfolders: {listed(shared)}. "
            "Set data.class_level to 2 if the subfolders are the classes, or else to 1.",
            class_level=2,
        )


def _subfolders(paths: list[_Folders]) -> dict[str, set[str]]:
    inside: dict[str, set[str]] = defaultdict(set)
    for path in filter(None, paths):
        inside[path[0]].update(path[1:2])
    return inside


def _shared(inside: dict[str, set[str]]) -> list[str]:
    counts = Counter(name for names in inside.values() for name in names)
    return sorted(name for name in counts if counts[name] > 1)
