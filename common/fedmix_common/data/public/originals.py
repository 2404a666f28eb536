"""The files that the sets' authors publish, which is also what torchvision keeps on disk."""

import gzip
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedmix_common.data.corpus import Decoded
from fedmix_common.data.public.catalogue import ImageSet
from fedmix_common.errors import InputError

_IDX_FILES = [
    f"{split}-{content}-ubyte"
    for split in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]
_BATCHES = {  # the test batch is last
    "cifar10": [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
    "cifar100": ["train", "test"],
}
_BINARY_FOLDER = {"cifar10": "cifar-10-batches-bin", "cifar100": "cifar-100-binary"}
_PYTHON_FOLDER = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def _find_idx(wanted: ImageSet, path: Path) -> list[Path]:
    # The two sets share their file names, so only the folder's name tells them apart.
    named = (path.parent if path.name == "raw" else path).name
    if named in {"MNIST", "FashionMNIST"} - {wanted.torchvision_name}:
        raise InputError(f"{path} holds {named}, but data.source is {wanted.name}.")
    folders = [path / f"{wanted.torchvision_name}/raw", path / "raw", path]
    spellings = [[name, f"{name}.gz", name.replace("-idx", ".idx")] for name in _IDX_FILES]
    return _find_all(folders, spellings)


def _read_idx(wanted: ImageSet, files: list[Path]) -> Decoded:
    train_x, train_y, test_x, test_y = map(_idx_array, files, (3, 1, 3, 1))
    if (len(train_x), len(test_x), train_x.shape[1:]) != (
        len(train_y),
        len(test_y),
        test_x.shape[1:],
    ):
        raise InputError(f"The IDX files in {files[0].parent} do not belong together.")
    return _joined(train_x[:, None], train_y, test_x[:, None], test_y)


def _idx_array(file: Path, dimensions: int) -> np.ndarray:
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("wrong header")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read {file} as IDX. Copy it again. ({error})") from None


def _find_binary(wanted: ImageSet, path: Path) -> list[Path]:
    names = [[f"{batch}.bin"] for batch in _BATCHES[wanted.name]]
    return _find_all([path / _BINARY_FOLDER[wanted.name], path], names)


def _read_binary(wanted: ImageSet, files: list[Path]) -> Decoded:
    label_bytes = 2 if wanted.name == "cifar100" else 1  # its coarse label comes first
    batches = []
    for file in files:
        try:
            batches.append(np.fromfile(file, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {file} as CIFAR. Copy it again. ({error})") from None
    rows = np.concatenate(batches)
    is_test = np.arange(len(rows)) >= len(rows) - len(batches[-1])
    return Decoded(rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1], is_test)


def _find_python(wanted: ImageSet, path: Path) -> list[Path]:
    name = _PYTHON_FOLDER[wanted.name]
    folder = path if path.name == name else path / name
    return _find_all([folder], [[batch] for batch in _BATCHES[wanted.name]])


def _read_python(wanted: ImageSet, files: list[Path]) -> Decoded:
    """These are pickles. torchvision opens one only if it has the original's checksum."""
    from torchvision import datasets

    loader, folder = getattr(datasets, str(wanted.torchvision_name)), files[0].parent
    try:
        train, test = (loader(folder.parent, train=train) for train in (True, False))
    except (RuntimeError, OSError):
        raise InputError(
            f"The files in {folder} do not have the checksums of the original {wanted.name}, so "
            "they are not safe to open. Download them again, or use the binary or Parquet version."
        ) from None
    train_x, test_x = (part.data.transpose(0, 3, 1, 2) for part in (train, test))
    return _joined(train_x, np.array(train.targets), test_x, np.array(test.targets))


def _find_all(folders: list[Path], spellings: list[list[str]]) -> list[Path]:
    """One file for each list of spellings, from the first folder that has any."""
    for folder in folders:
        found = [[folder / n for n in names if (folder / n).is_file()] for names in spellings]
        if all(found):
            return [files[0] for files in found]
        if any(found):
            raise InputError(f"{folder} lacks the file {spellings[found.index([])][0]}.")
    return []


def _joined(x: np.ndarray, y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray) -> Decoded:
    is_test = np.arange(len(y) + len(test_y)) >= len(y)
    return Decoded(np.concatenate([x, test_x]), np.concatenate([y, test_y]), is_test)


Layout = tuple[Callable[[ImageSet, Path], list[Path]], Callable[[ImageSet, list[Path]], Decoded]]
_IDX: list[Layout] = [(_find_idx, _read_idx)]
_CIFAR: list[Layout] = [(_find_binary, _read_binary), (_find_python, _read_python)]
LAYOUTS = {"mnist": _IDX, "fashion-mnist": _IDX, "cifar10": _CIFAR, "cifar100": _CIFAR}
