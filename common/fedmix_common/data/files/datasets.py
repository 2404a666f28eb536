"""Any torch Dataset, written out as files that the readers map or stream."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fedmix_common.data.files.arrays import label_names
from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.data.files.scratch import scratch_file
from fedmix_common.errors import InputError, StorageError

_Items = Iterable[tuple[Any, Array | None]]
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def save_dataset(dataset: Dataset[Any], folder: Path) -> Path:
    """Write the items, which are `(input, label)` pairs or bare inputs, and return the file."""
    if isinstance(dataset, DataLoader):
        raise InputError(
            "data is a DataLoader. Pass its Dataset, as data=loader.dataset, and set the batches "
            "with train.batch_size."
        )
    items = _items(dataset)
    first = next(items, None)
    if first is None:
        raise InputError("The Dataset is empty.")
    save = _save_images if isinstance(first[0], Image.Image) else _save_arrays
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return save(chain([first], items), _classes(dataset), folder)
    except OSError as error:
        raise StorageError(f"Cannot copy the Dataset to {folder}: {error}.") from error


def _items(dataset: Any) -> Iterator[tuple[Any, Array | None]]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        items = iter(dataset)
    else:
        _refuse_random_items(dataset)
        items = (dataset[index] for index in range(len(dataset)))
    return map(_pair, items)


def _pair(item: Any) -> tuple[Any, Array | None]:
    parts = item if isinstance(item, tuple | list) else [item]
    if isinstance(item, dict) or len(parts) not in (1, 2):
        raise InputError("Each item of a Dataset must be an (input, label) pair.")
    x = parts[0] if isinstance(parts[0], Image.Image) else _array(parts[0])
    return x, _array(parts[1]) if len(parts) == 2 else None


def _array(value: Any) -> Array:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _refuse_random_items(dataset: Any) -> None:
    """One draw would be frozen for the run, and a site's ledger could not know the records."""
    for index in range(0, len(dataset), len(dataset) // 16 + 1):
        one, other = (np.asarray(_pair(dataset[index])[0]).tobytes() for _ in range(2))
        if one != other:
            raise InputError(
                f"Item {index} of the Dataset changes each time it is read. Remove its random "
                "transforms; train.augment crops and flips during training."
            )


def _classes(dataset: Any) -> Array | None:
    if isinstance(dataset, Subset):
        return _classes(dataset.dataset)
    names = getattr(dataset, "classes", None)
    return None if names is None else np.array([str(name) for name in names])


def _labels(labels: list[Any], classes: Array | None) -> list[object]:
    """Names of classes, or else numbers, which the reader takes as classes or as they are."""
    if len({None if label is None else label.shape for label in labels}) > 1:
        raise InputError("The Dataset's labels differ in shape. Give each item one label.")
    if labels[0] is None:
        return []
    y = np.stack(labels)
    if y.dtype.kind == "f" and y.size == len(y) and classes is None and (y != y.round()).any():
        return list(y.ravel().tolist())
    return label_names(y, classes, len(labels), "The Dataset")


def _save_arrays(items: _Items, classes: Array | None, folder: Path) -> Path:
    labels, layout = [], None
    with scratch_file() as raw:
        for index, (x, label) in enumerate(items):
            if not isinstance(x, np.ndarray) or x.dtype.kind not in "buif" or not x.size:
                raise InputError(f"Item {index} of the Dataset is not an array of numbers.")
            x = x if x.dtype == np.uint8 else x.astype(np.float32)
            layout = layout or (x.dtype, x.shape)
            if (x.dtype, x.shape) != layout:
                raise InputError(
                    f"Item {index} of the Dataset is {x.dtype} of shape {x.shape}, unlike the "
                    "first. Resize the items, or return PIL images."
                )
            raw.write(x.tobytes())
            labels.append(label)
        raw.flush()
        arrays: dict[str, Any] = {"x": np.memmap(raw, x.dtype, "r", shape=(len(labels), *x.shape))}
        if values := _labels(labels, classes):
            arrays["y"] = np.array(values)
        np.savez(folder / "dataset.npz", **arrays)
    return folder / "dataset.npz"


def _save_images(items: _Items, classes: Array | None, folder: Path) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    layout = pa.schema({"image": pa.struct({"bytes": pa.binary()}), "label": pa.string()})
    encoded = ((_png(image), label) for image, label in items)
    with pq.ParquetWriter(folder / "dataset.parquet", layout, compression="none") as writer:
        while batch := list(islice(encoded, 256)):
            values = _labels([label for _, label in batch], classes)
            names = [*map(str, values)] or [""] * len(batch)
            images = [{"bytes": content} for content, _ in batch]
            writer.write_table(pa.table({"image": images, "label": names}, layout))
    return folder / "dataset.parquet"


def _png(image: Any) -> bytes:
    if not isinstance(image, Image.Image) or image.mode in ("I", "F"):
        raise InputError(
            "A Dataset's inputs must all be 8-bit or 16-bit PIL images, or all arrays."
        )
    upright = ImageOps.exif_transpose(image)
    content = io.BytesIO()
    (upright if image.mode in _PNG_MODES else upright.convert("RGB")).save(
        content, "PNG", compress_level=1
    )
    return content.getvalue()
