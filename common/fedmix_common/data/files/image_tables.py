"""Labels for image files, from tables that name the files."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmix_common.data.files.delimited import read_table
from fedmix_common.data.files.label import label_candidates, question
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.raw_dataset import Array, Named, RawDataset, Request
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.files.review import table_dataset
from fedmix_common.data.files.workbooks import read_worksheet
from fedmix_common.data.names import absent, key_of, listed
from fedmix_common.errors import InputError


def labelled_by_table(
    dataset: RawDataset,
    root: Path,
    files: list[Path],
    table_files: list[Path],
    folders: Named,
    request: Request,
) -> RawDataset | None:
    """None if no table names the images, or if their top `folders` are known to be the classes."""
    has_folders = len(folders.names) > 1 and "" not in folders.names and not request.is_regression
    is_known = has_folders and not absent(folders.names, request.classes)
    if is_known and not request.data.label:
        return None
    tables, images = {}, []
    for file, table in _tables(table_files, request, may_be_notes=has_folders):
        if found := _named_images(table, root, file.parent, files):
            key, indices = found
            if strays := np.count_nonzero(indices < 0):
                notice(f"{strays} rows of {file} name no image that is there.")
            table.keep(indices >= 0)
            table.drop(key)
            tables[file] = table
            images.append(indices[indices >= 0])
    if not tables:
        return None
    first = next(iter(tables.values()))
    if has_folders and key_of(request.data.label or "") not in first.names:
        if all(map(_repeats, tables.values(), (folders.codes[some] for some in images))):
            return None
        raise question(
            first,
            label_candidates(first, request.data),
            f"names the images, which are in the folders {listed(folders.names)}. If those are "
            "the classes, set data.class_level=1. If not,",
        )
    # Every image needs a label, so no row may be skipped.
    rows = table_dataset([*tables.values()], request.changed(unlabelled=None), has_inputs=False)
    image_of_row = np.concatenate(images)
    row_of_image = np.full(len(files), -1)
    row_of_image[image_of_row] = np.arange(len(image_of_row))
    if len(lacking := np.flatnonzero(row_of_image < 0)):
        raise InputError(
            f"{len(lacking)} images, such as {files[lacking[0]]}, have no row in {first.source}. "
            "Add their rows, or move them out of the folder."
        )
    labels = rows.known_labels.take(row_of_image)
    if (conflicts := labels.codes[image_of_row] != rows.known_labels.codes).any():
        raise InputError(
            f"{first.source} gives {files[image_of_row[conflicts.argmax()]]} several labels. "
            "Keep one row for each image."
        )
    return replace(
        dataset,
        labels=labels,
        owners=rows.owners and rows.owners.take(row_of_image),
        label_column=rows.label_column,
        label_files=list(tables),
    )


def _tables(
    table_files: list[Path], request: Request, *, may_be_notes: bool
) -> Iterator[tuple[Path, RawTable]]:
    for file in table_files:
        read = read_worksheet if file.suffix.lower() == ".xlsx" else read_table
        with suppress(*[InputError] if may_be_notes else []):
            yield file, read(file, request.data)


def _named_images(
    table: RawTable, root: Path, folder: Path, files: list[Path]
) -> tuple[str, Array] | None:
    """The column that names the most images, and each row's index in `files`, or -1."""
    best, most = None, min(len(table), len(files)) / 2
    for index_of in _spellings(root, folder, files):
        for key, cells in table.cells.items():
            indices = np.array([index_of.get(_plain(cell), -1) for cell in cells.to_pylist()])
            if (count := len(np.unique(indices[indices >= 0]))) > most:
                best, most = (key, indices), count
    return best


def _spellings(root: Path, folder: Path, files: list[Path]) -> Iterator[dict[str, int]]:
    """Images below the table's `folder` by path or name, and then by name without a suffix."""
    below = {index: file for index, file in enumerate(files) if file.is_relative_to(folder)}
    for is_whole in (True, False):
        index_of: dict[str, int] = {}
        for index, file in below.items():
            whole = [file.relative_to(folder), file.relative_to(root), file.name]
            for name in {_plain(str(name)) for name in (whole if is_whole else [file.stem])}:
                index_of[name] = -1 if name in index_of else index  # two images may share a name
        yield index_of


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")


def _repeats(table: RawTable, folders: Array) -> bool:
    """Whether the label column, or any if none is obvious, sorts images as their folders do."""
    for key in label_candidates(table, table.data, by_name=True) or table.cells:
        values = table.cells[key].to_pylist()
        if len({*zip(values, folders, strict=True)}) == len(set(values)) == len(set(folders)):
            return True
    return False
