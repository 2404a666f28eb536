"""Backbones' files on this machine, kept by their hash."""

import hashlib
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedmix_common.data.cache import cached_arrays
from fedmix_common.errors import StorageError
from fedmix_common.storage import write_atomically
from fedmix_common.tensors.flat import MalformedError

# No other name is ever stored: `transformers` would follow an adapter's file to a hub.
FILES = (
    "config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class BackboneMissing(StorageError):
    """Its files have not reached this machine, or have left its cache."""


def folder_of(digest: str) -> Path:
    def refuse(_: Path) -> None:
        raise BackboneMissing("The pretrained model is no longer in the cache. Start again.")

    return _kept(digest, refuse)


def is_kept(digest: str) -> bool:
    try:
        folder_of(digest)
    except BackboneMissing:
        return False
    return True


def digest_of(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in _files(folder):
        with file.open("rb") as content:
            digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def keep_folder(source: Path, digest: str) -> None:
    def copy(folder: Path) -> None:
        for file in _files(source):
            shutil.copyfile(file, folder / file.name)
        if digest_of(folder) != digest:
            raise StorageError(f"{source} is missing or damaged. Restore it.")

    _kept(digest, copy)


def keep_tensors(files: Mapping[str, Tensor], digest: str) -> None:
    """The files as a coordinator sent them, which is not trusted."""

    def write(folder: Path) -> None:
        for name in files.keys() & FILES:
            files[name].flatten().view(torch.uint8).numpy().tofile(folder / name)
        if digest_of(folder) != digest:
            raise MalformedError("The pretrained model does not have the hash that it should.")

    _kept(digest, write)


def as_tensors(digest: str) -> dict[str, Tensor]:
    return {
        file.name: torch.from_file(str(file), size=file.stat().st_size, dtype=torch.uint8)
        for file in _files(folder_of(digest))
    }


def copy_to(target: Path, digest: str) -> None:
    if digest_of(target) != digest:
        for file in _files(folder_of(digest)):
            write_atomically(target / file.name, file.read_bytes())


def _kept(digest: str, fill: Callable[[Path], None]) -> Path:
    return cached_arrays(f"backbone/{digest}", fill)


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in FILES if (folder / name).is_file()]
