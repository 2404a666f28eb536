"""Which files of a folder are data, and which of them are for testing."""

import os
import re
import unicodedata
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


def part_of(name: str) -> str | None:
    return _PARTS.get(name.lower())


def held_out_files(root: Path, files: list[Path], *, by_name: bool) -> list[bool] | None:
    """Whether each file is for testing, if there are train and test parts.

    Beside a test part, a validation part is trained on. Without one, it is the test part.
    """
    parts = []
    for file in files:
        *folders, name = file.relative_to(root).parts
        words = [*folders, *re.split(r"[-_. ]", name)] if by_name else folders[:1]
        parts.append(next(filter(None, map(part_of, words)), None))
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
