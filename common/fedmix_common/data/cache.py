"""Arrays that are decoded once, then memory-mapped by every process on the machine."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from fedmix_common.errors import InputError, StorageError
from fedmix_common.storage import cache_dir

_VERSION = 4  # raise it when a reader's output changes


def cached_arrays(key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for `key`. One process builds it while the others wait.

    `key` must name all that the content depends on. The folder appears whole or not at all.
    """
    folder = cache_dir() / f"arrays-v{_VERSION}" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private records
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                _build(folder, build)
    except OSError as error:
        raise StorageError(
            f"Cannot fill the data cache {folder.parent}: {error}. "
            "Make room there, or set XDG_CACHE_HOME to another folder."
        ) from error
    return folder


def open_array(path: Path) -> np.ndarray:
    """Map a .npy file. Processes share its pages, and a write never reaches the file."""
    return np.asarray(np.load(path, mmap_mode="c"))


def open_tensor(path: Path) -> Tensor:
    return torch.from_numpy(open_array(path))


def files_key(files: Iterable[Path]) -> str:
    """Text that changes when one of the files does, without reading them."""
    try:
        states = [(file.absolute(), file.stat()) for file in files]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return repr([(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states])


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        (partial / ".sizes").write_text(_sizes(partial))
        for file in filter(Path.is_file, partial.iterdir()):
            with file.open("r+b") as stream:  # Windows syncs only what is open for writing
                os.fsync(stream.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    """Cache cleaners remove single files, so the folder's presence is not enough."""
    try:
        return (folder / ".sizes").read_text() == _sizes(folder)
    except OSError:
        return False


def _sizes(folder: Path) -> str:
    files = sorted(file for file in folder.iterdir() if file.name != ".sizes" and file.is_file())
    return repr([(file.name, file.stat().st_size) for file in files])
