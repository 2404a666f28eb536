"""Which files of a folder are data, and which of them are for testing."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from fedmix_common.errors import InputError

_PARTS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
_WORDS = re.compile(r"[-_. ]")


def list_files(root: Path) -> list[Path]:
    """Every file below `root` but the hidden ones, in an order that is the same on any machine."""

    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            raise InputError(f"{folder} links to {real}, which is already part of the data.")
        visited.add(real)
        folders[:] = filter(_is_visible, folders)
        files += [Path(folder, name) for name in filter(_is_visible, names)]
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))


def list_tables(root: Path, parts: Iterable[str]) -> list[Path]:
    """Tables that may label images: those at the top of `root` and of its parts."""
    folders = [root, *(root / part for part in sorted(parts))] if root.is_dir() else []
    return [
        file
        for folder in folders
        for file in sorted(folder.iterdir())
        if file.name.lower().endswith((".csv", ".tsv", ".csv.gz", ".xlsx"))
        and _is_visible(file.name)
        and "submission" not in file.name.lower()  # a competition's example, with made-up labels
    ]


def part_of(name: str) -> str | None:
    return _PARTS.get(name.lower())


def part_in(name: str) -> str | None:
    """The part that a word of `name` stands for, as in `seg_train` or `test-00001.parquet`."""
    return next(filter(None, map(part_of, _WORDS.split(name))), None)


def parts_of_files(root: Path, files: list[Path]) -> list[str | None]:
    parts = []
    for file in files:
        *folders, name = file.relative_to(root).parts
        part = next(filter(None, map(part_of, folders)), None) or part_in(name)
        parts.append(part or ("train" if "dev" in [*folders, *_WORDS.split(name)] else None))
    # Beside a plain `test`, files with names of their own, such as sites' names, are for training.
    tops = {file.relative_to(root).parts[0].partition(".")[0].lower() for file in files}
    if "test" in tops and "train" not in parts:
        return [part or "train" for part in parts]
    return parts


def held_out_files(root: Path, files: list[Path], parts: list[str | None]) -> list[bool] | None:
    """Whether each file is for testing, if there are train and test parts.

    Beside a test part, a validation part is trained on. Without one, it is the test part.
    """
    held_out = "test" if "test" in parts else "validation"
    if held_out not in parts or set(parts) == {held_out}:
        return None
    if None in parts:
        raise InputError(
            f"{root} has a {held_out} part, but {files[parts.index(None)]} is in neither it nor a "
            "train part. Move it into one, or rename the part."
        )
    return [part == held_out for part in parts]


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX", "@eaDir"))
