"""From a path or a Dataset to its contents. A new format is one reader and one row here."""

import importlib
import logging
import shutil
import tempfile
import weakref
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import Dataset

from fedmix_common.data.files.contents import Contents, Request
from fedmix_common.data.files.datasets import save_dataset
from fedmix_common.data.files.listing import held_out_files, list_files
from fedmix_common.data.files.pictures import SUFFIXES
from fedmix_common.data.files.scratch import scratch_file
from fedmix_common.data.files.texts import read_lines
from fedmix_common.errors import InputError
from fedmix_common.storage import cache_dir

log = logging.getLogger("fedmix")

DataSource: TypeAlias = Path | Dataset[Any]

# By module and function, so that only a table's reader pays for importing pyarrow.
_IMAGES = "pictures.read_images"
_READERS = {
    _IMAGES: SUFFIXES.split(),
    "parquet.read_parquet": [".parquet", ".pq"],
    "arrays.read_npz": [".npz"],
    "delimited.read_delimited": [".csv", ".tsv"],
    "texts.read_leaf_json": [".json"],
}
_READER_OF = {suffix: reader for reader, suffixes in _READERS.items() for suffix in suffixes}
_FORMATS = "a folder of images per class, .csv, .tsv, .parquet, .npz or LEAF .json"


def read_contents(source: DataSource | str, request: Request) -> Contents:
    if not isinstance(source, Path | str):
        return _read_dataset(source, request)
    path = Path(source).expanduser()
    try:
        if request.schema and request.schema.kind == "text" and path.suffix.lower() == ".txt":
            return replace(read_lines(path), source=str(path))
        reader, files = data_files(path)
        module, _, function = reader.partition(".")
        read = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        contents: Contents = read(path, files, request)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    if request.group and contents.label_column is None:
        raise InputError(f"data.group names a column, but {path} is no table.")
    if contents.file_sizes is not None and path.is_dir():
        if held_out := held_out_files(path, files, by_name=reader != _IMAGES):
            contents = replace(contents, is_test=np.repeat(held_out, contents.file_sizes))
        contents = replace(contents, files=[file.relative_to(path).as_posix() for file in files])
    return replace(contents, source=str(path))


def data_files(path: Path) -> tuple[str, list[Path]]:
    """The reader for `path`, and the files that it reads."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        suffix = ".csv" if path.suffix.lower() == ".txt" else path.suffix.lower()
        if suffix not in _READER_OF:
            raise InputError(f"{path} is not {_FORMATS}. Save or unpack it as one of those.")
        return _READER_OF[suffix], [path]
    found = defaultdict(list)
    for file in list_files(path):
        found[_READER_OF.get(file.suffix.lower())].append(file)
    strays = found.pop(None, [])
    if not found:
        raise InputError(f"{path} holds no data. Give {_FORMATS}.")
    # Photos often come with a table of notes, and tables with a JSON file of notes.
    kinds = [reader for reader in _READERS if reader in found]
    others = [file for reader in kinds[1:] for file in found[reader]]
    if kinds[0] == _IMAGES and len(found[_IMAGES]) <= len(others):
        kinds.append(kinds.pop(0))
    strays += [file for reader in kinds[1:] for file in found[reader]]
    if strays:
        log.warning("Skipping %d other files in %s, such as %s.", len(strays), path, strays[0].name)
    return kinds[0], found[kinds[0]]


def _read_dataset(dataset: Dataset[Any], request: Request) -> Contents:
    scratch_file().close()  # makes the cache folder, or says why it cannot
    folder = Path(tempfile.mkdtemp(prefix="dataset-", dir=cache_dir()))
    try:
        contents = read_contents(save_dataset(dataset, folder), replace(request, label=None))
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(contents.inputs, shutil.rmtree, folder, ignore_errors=True)
    return replace(contents, source="the Dataset")
