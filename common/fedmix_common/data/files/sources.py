"""From a path or a Dataset to a RawDataset. A new format is one reader and one row here."""

import importlib
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import Dataset

from fedmix_common.data.files.datasets import save_dataset
from fedmix_common.data.files.listing import held_out_files, list_files, parts_of_files
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.pictures import SUFFIXES
from fedmix_common.data.files.raw_dataset import Numbers, RawDataset, Request
from fedmix_common.data.files.scratch import scratch_file
from fedmix_common.data.files.texts import read_lines
from fedmix_common.errors import InputError
from fedmix_common.storage import cache_dir

DataSource: TypeAlias = Path | Dataset[Any]

# By module and function, so that only a table's reader pays for importing pyarrow.
# Of a folder with several kinds of file, the first kind here is read.
_IMAGES = "image_folders.read_images"
_DELIMITED = "delimited.read_delimited"
_KINDS = [
    (_IMAGES, tuple(SUFFIXES.split())),
    ("parquet.read_parquet", (".parquet", ".pq")),
    ("arrays.read_npz", (".npz",)),
    (_DELIMITED, (".csv", ".tsv")),
    ("texts.read_leaf_json", (".json",)),
    (_DELIMITED, (".csv.gz", ".tsv.gz")),
    ("workbooks.read_workbooks", (".xlsx", ".xlsm", ".xls")),
    (_DELIMITED, (".data", ".data.gz")),
]
_FORMATS = "a folder of images, .csv, .tsv, .xlsx, .parquet, .npz or LEAF .json"


def read_dataset(source: DataSource | str, request: Request) -> RawDataset:
    if not isinstance(source, Path | str):
        return _read_dataset(source, request)
    path = Path(source).expanduser()
    try:
        if path.suffix.lower() == ".txt" and (lines := read_lines(path, request)):
            return replace(lines, source=str(path))
        reader, files, strays = _data_files(path)
        module, _, function = reader.partition(".")
        read = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        with within_memory(path):
            dataset: RawDataset = read(path, files, request)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    if strays := [file for file in strays if file not in dataset.label_files]:
        notice(f"Skipping {len(strays)} other files in {path}, such as {strays[0].name}.")
    if request.data.group and dataset.label_column is None:
        raise InputError(f"data.group names a column, but {path} is no table.")
    if isinstance(dataset.labels, Numbers) and request.schema is None:
        _refuse_constant(dataset.labels, dataset.label_column or "y", path)
    if dataset.file_sizes is not None and path.is_dir():
        if reader != _IMAGES and (
            tests := held_out_files(path, files, parts_of_files(path, files))
        ):
            dataset = replace(dataset, is_test=np.repeat(tests, dataset.file_sizes))
        dataset = replace(dataset, files=[file.relative_to(path).as_posix() for file in files])
    return replace(dataset, source=str(path))


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"Reading {path} needs more memory than this process may use. Raise its memory limit, "
            "or use fewer records."
        ) from None


def _refuse_constant(labels: Numbers, name: str, path: Path) -> None:
    if len(labels.values) > 1 and not np.ptp(labels.values):
        raise InputError(
            f"{path}: the label {name!r} is {labels.values[0]:g} in every row, so there is nothing "
            "to predict. Check data.label."
        )


def _data_files(path: Path) -> tuple[str, list[Path], list[Path]]:
    """The reader for `path`, the files that it reads, and the others."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        if path.name.lower().endswith((".txt", ".txt.gz")):
            return _DELIMITED, [path], []
        if (kind := _kind_of(path)) is None:
            raise InputError(f"{path} is not {_FORMATS}. Save or unpack it as one of those.")
        return _KINDS[kind][0], [path], []
    files, found = list_files(path), defaultdict(list)
    for file in files:
        if (kind := _kind_of(file)) is not None:
            found[kind].append(file)
    if not found:
        raise InputError(f"{path} holds no data. Give {_FORMATS}.")
    # Photos often come with a table of notes, and tables with a JSON file of notes.
    kind, *others = sorted(found)
    if _KINDS[kind][0] == _IMAGES and len(found[kind]) <= sum(len(found[k]) for k in others):
        kind = others[0]
    chosen = set(found[kind])
    return _KINDS[kind][0], found[kind], [file for file in files if file not in chosen]


def _kind_of(file: Path) -> int | None:
    name = file.name.lower()
    return next((kind for kind, (_, ends) in enumerate(_KINDS) if name.endswith(ends)), None)


def _read_dataset(source: Dataset[Any], request: Request) -> RawDataset:
    scratch_file().close()  # makes the cache folder, or says why it cannot
    folder = Path(tempfile.mkdtemp(prefix="dataset-", dir=cache_dir()))
    try:
        dataset = read_dataset(save_dataset(source, folder), request.changed(label=None))
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(dataset.inputs, shutil.rmtree, folder, ignore_errors=True)
    return replace(dataset, source="the Dataset")
