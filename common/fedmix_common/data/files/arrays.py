"""`.npz` files with `x`, `y` and, optionally, `classes`."""

import math
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from fedmix_common.data.description import MAX_INPUT_VALUES
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.pictures import as_pixels, natural_shape
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import (
    BATCH_VALUES,
    Array,
    Inputs,
    Labels,
    Numbers,
    RawDataset,
    Request,
    check_records,
)
from fedmix_common.data.files.scratch import scratch_file
from fedmix_common.data.files.spellings import checked_names
from fedmix_common.data.names import listed
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import MAX_VALUE, TINY_SIDE

_CHANNELS = (1, 3)
_AXES = {"signals": ("time",), "volumes": ("depth", "height", "width")}


class Arrays(Inputs):
    def __init__(self, parts: dict[str, Array], layout: str | None) -> None:
        """`parts` holds each file's inputs by its name."""
        for name, x in parts.items():
            if x.dtype.kind not in "buif" or not x.size or not x.ndim:
                raise InputError(f"{name}: x must hold numbers, but is {x.dtype} of {x.shape}.")
            if math.prod(x.shape[1:]) > MAX_INPUT_VALUES and x.dtype != np.uint8:
                raise InputError(
                    f"{name}: an input has shape {x.shape[1:]}; the limit is "
                    f"{MAX_INPUT_VALUES:,} values."
                )
        self._parts = {name: _channels_first(name, x, layout) for name, x in parts.items()}
        layouts = {(x.shape[1:], x.dtype == np.uint8) for x in self._parts.values()}
        if len(layouts) > 1:
            raise InputError(f"The inputs in {listed(parts)} differ in shape or type.")
        self._shape, is_bytes = layouts.pop()
        self.kind = "image" if len(self._shape) == 3 else "array"
        self.pixels = self.kind == "image" and is_bytes and self._shape[0] in _CHANNELS

    def __len__(self) -> int:
        return sum(map(len, self._parts.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return natural_shape(self._shape[0], [self._shape[1:]]) if self.pixels else self._shape

    @property
    def photos(self) -> bool:
        return self.pixels and max(self._shape[1:]) > TINY_SIDE

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        shape = schema.input_shape
        is_flat = self._shape == (math.prod(shape),) and (len(shape) == 1 or shape[0] == 1)
        resize = self.pixels and schema.holds_pixels and (self._shape != shape or schema.backbone)
        if schema.columns or schema.kind == "text":
            raise InputError("The run's inputs are not arrays: they have named columns or text.")
        if schema.deep:
            raise InputError("The run's inputs are not arrays: they are 16-bit image files.")
        if not (self._shape == shape or is_flat or resize):
            raise InputError(f"The inputs have shape {self._shape}, but the run's have {shape}.")
        largest, step = 0.0, max(1, BATCH_VALUES // math.prod(self._shape))
        for name, x in self._parts.items():
            for start in range(0, len(x), step):
                batch = x[start : start + step]
                if resize:
                    yield from (as_pixels(_image(item), schema)[None] for item in batch)
                    continue
                if batch.dtype != np.uint8:
                    sizes = np.abs(batch.reshape(len(batch), -1), dtype=np.float64).max(1)
                    if len(bad := np.flatnonzero(~(sizes <= MAX_VALUE))):
                        raise InputError(f"{name}: x[{start + bad[0]}] holds NaN or infinity.")
                    largest = max(largest, sizes.max())
                yield batch.reshape(-1, *shape)
        if schema.holds_pixels and 0 < largest <= 1:
            raise InputError("The inputs lie between 0 and 1, but the run's go from 0 to 255.")

    def identities(self) -> Iterable[bytes]:
        dtype = np.uint8 if self.pixels else np.dtype("<f4")
        return (np.asarray(item, dtype).tobytes() for x in self._parts.values() for item in x)


def read_npz(root: Path, files: list[Path], request: Request) -> RawDataset:
    parts, labels = {}, []
    for file in files:
        try:
            with zipfile.ZipFile(file) as archive, np.load(file, allow_pickle=False) as arrays:
                keys = {key.lower(): key for key in arrays.files}
                if "x" not in keys or (request.labelled and "y" not in keys):
                    raise InputError(
                        f"{file} holds {listed(arrays.files)}. Save it as np.savez(file, x=x, y=y)."
                    )
                parts[str(file)] = x = _mapped(file, archive, f"{keys['x']}.npy")
                if request.labelled:
                    y = _mapped(file, archive, f"{keys['y']}.npy")
                    classes = arrays[keys["classes"]] if "classes" in keys else None
                    labels += label_values(y, classes, len(x), str(file), request)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {file} as an .npz of plain numbers or text: {error}"
            ) from None
    sizes = [len(x) for x in parts.values()]
    known = as_labels(labels, str(root), request) if request.labelled else None
    return RawDataset(Arrays(parts, request.data.layout), known, sizes)


def as_labels(values: list[object], source: str, request: Request) -> Labels:
    if request.is_regression:
        return Numbers(np.array(values, np.float64))
    return checked_names(values, source, request)


def label_values(
    y: Array, classes: Array | None, count: int, source: str, request: Request
) -> list[object]:
    if not request.is_regression:
        return label_names(y, classes, count, source)
    y = _one_each(y, count, source)
    if y.dtype.kind not in "buif" or classes is not None:
        raise InputError(f"{source} has classes or text as labels, but regression needs numbers.")
    if len(bad := np.flatnonzero(~(np.abs(y, dtype=np.float64) <= MAX_VALUE))):
        raise InputError(
            f"{source}: label {bad[0]} is {y[bad[0]]}. Correct it, or remove the record."
        )
    return list(y.tolist())


def label_names(y: Array, classes: Array | None, count: int, source: str) -> list[object]:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    y = _one_each(y, count, source)
    if y.dtype.kind in "SU":
        return list((np.char.decode(y) if y.dtype.kind == "S" else y).tolist())
    if y.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(y) | (y != y.round()))):
        problem = f"{source}: label {bad[0]} is {y[bad[0]]}, which is no class."
        raise UnsettledError(problem, **({"task": "regression"} if np.isfinite(y[bad[0]]) else {}))
    y = y.astype(np.int64)
    if classes is not None and not 0 <= y.min() <= y.max() < len(classes):
        raise InputError(f"{source} has labels that are no index of its {len(classes)} classes.")
    return list((y if classes is None else classes.astype(str)[y]).tolist())


def _one_each(y: Array, count: int, source: str) -> Array:
    if y.shape not in ((count,), (count, 1)):
        raise InputError(f"{source} has {count} inputs, but its labels have shape {y.shape}.")
    return y.reshape(count)


def _mapped(file: Path, archive: zipfile.ZipFile, name: str) -> Array:
    """Map a member of the archive, which numpy would read into memory."""
    entry = archive.getinfo(name)
    with archive.open(entry) as member:  # before anything is unpacked
        check_records(file, math.prod(_header(member)[0][:1]))
    if entry.compress_type == zipfile.ZIP_STORED:
        with file.open("rb") as stream:
            stream.seek(entry.header_offset + 26)  # the lengths of the name and the extra field
            stream.seek(sum(struct.unpack("<HH", stream.read(4))), 1)
            return _map_npy(stream)
    with scratch_file(entry.file_size) as copy, archive.open(entry) as member:
        shutil.copyfileobj(member, copy)
        copy.seek(0)
        return _map_npy(copy)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    is_first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)


def _map_npy(stream: IO[bytes]) -> Array:
    shape, fortran, dtype = _header(stream)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    return np.asarray(np.memmap(stream, dtype, "r", stream.tell(), shape, "F" if fortran else "C"))


def _channels_first(name: str, x: Array, layout: str | None) -> Array:
    if axes := _AXES.get(layout or ""):
        if x.ndim - len(axes) not in (1, 2):
            raise InputError(
                f"{name}: x has shape {x.shape}, but {layout} are (records, channels, "
                f"{', '.join(axes)}), with or without the channels. Check data.layout."
            )
        return x if x.ndim - len(axes) == 2 else x[:, None]
    if layout is None and x.ndim == 3 and x.shape[1] != x.shape[2] and x.dtype != np.uint8:
        notice(
            f"{name}: inputs of shape {x.shape[1:]} are read as grey images. Say which they are: "
            "--set data.layout=signals for (channels, time), or data.layout=images."
        )
    if x.ndim in (1, 3):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        return x.transpose(0, 3, 1, 2)
    return x


def _image(item: Array) -> Image.Image:
    return Image.fromarray(item[0] if len(item) == 1 else item.transpose(1, 2, 0))
