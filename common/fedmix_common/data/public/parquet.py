"""Parquet files in the Hugging Face layout, where an image is a struct that holds its file."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedmix_common.data.cache import cached_arrays, files_key
from fedmix_common.data.corpus import Decoded
from fedmix_common.data.hugging_face import class_names_in
from fedmix_common.data.public.catalogue import ImageSet
from fedmix_common.errors import InputError

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_DEPTHS = ("", "[!.]*/", "[!.]*/[!.]*/")


def find(path: Path) -> list[Path]:
    """The Parquet files at `path`, or the nearest ones below it."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []
    levels = (sorted(path.glob(f"{depth}[!.]*.parquet")) for depth in _DEPTHS)
    files = next(filter(None, levels), [])
    if len({file.parent for file in files if file.parent.name not in ("train", "test")}) > 1:
        raise InputError(f"Several folders in {path} hold Parquet files. Give just one of them.")
    shards = (_SHARD.match(file.name) for file in files)
    for (split, total), count in Counter(shard.groups() for shard in shards if shard).items():
        if count < int(total):
            raise InputError(f"{path} has only {count} of the {int(total)} files of {split}.")
    return files


def is_test(file: Path) -> bool:
    words = re.split(r"[^a-z]+", file.stem.lower())
    return "test" in words or ("train" not in words and file.parent.name == "test")


def column_names(file: Path) -> list[str]:
    return list(_open(file).schema_arrow.names)


def batches(file: Path, columns: list[str]) -> Iterator[Any]:
    import pyarrow

    table = _open(file)
    if missing := [name for name in columns if name not in table.schema_arrow.names]:
        found = ", ".join(table.schema_arrow.names)
        raise InputError(f"{file} has no column {missing[0]}, only {found}. Check data.source.")
    try:
        for batch in table.iter_batches(8192, columns=columns, use_threads=False):
            for name in columns:
                if batch[name].null_count:
                    raise InputError(f"{file} has an empty cell in its column {name}.")
            yield batch
    except (pyarrow.ArrowException, OSError) as error:
        raise _damaged(file, error) from None


def owner_sizes(wanted: ImageSet, files: list[Path]) -> dict[str, int]:
    """How many training records each owner has. No image is read."""

    def count(folder: Path) -> None:
        sizes = Counter[str]()
        for file in files:
            if not is_test(file):
                for batch in batches(file, [str(wanted.owner_column)]):
                    sizes.update(map(str, batch[0].to_pylist()))
        (folder / "sizes.json").write_text(json.dumps(sizes))

    folder = cached_arrays(f"{wanted.name}/owners/{files_key(files)}", count)
    return dict(json.loads((folder / "sizes.json").read_text()))


def read_images(wanted: ImageSet, files: list[Path], only_owners: list[str] | None) -> Decoded:
    import pyarrow.compute

    columns = [wanted.image_column, wanted.label_column, *filter(None, [wanted.owner_column])]
    pixels = bytearray()
    labels, owners = [], []
    positions: list[int] = []
    seen = 0  # training records, drawn or not
    for file in files:
        _check_classes(wanted, file)
        for batch in batches(file, columns):
            places = np.full(len(batch), -1) if is_test(file) else seen + np.arange(len(batch))
            seen += 0 if is_test(file) else len(batch)
            if wanted.owner_column:
                names = batch[wanted.owner_column].cast("string")
                if only_owners is not None and not is_test(file):
                    drawn = pyarrow.compute.is_in(names, pyarrow.array(only_owners))
                    batch, names = batch.filter(drawn), names.filter(drawn)
                    places = places[np.asarray(drawn)]
                owners += names.to_pylist()
            for cell in batch[wanted.image_column].to_pylist():
                pixels += _decode(cell, wanted, file)
            labels += batch[wanted.label_column].to_pylist()
            positions += places.tolist()
    channels, height, width = wanted.shape
    return Decoded(
        np.frombuffer(pixels, np.uint8).reshape(-1, height, width, channels).transpose(0, 3, 1, 2),
        np.array(labels),
        np.array(positions) < 0,
        np.array(owners, object) if wanted.owner_column else None,
        np.array(positions, np.int64),
    )


def _open(file: Path) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise _damaged(file, error) from None


def _damaged(file: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {file} as Parquet. Copy or download it again. ({error})")


def _check_classes(wanted: ImageSet, file: Path) -> None:
    """MNIST and Fashion-MNIST differ in nothing but their class names, which copies respell."""
    names = class_names_in(_open(file).schema_arrow.metadata).get(wanted.label_column)
    if names and (len(names), names[0][:1]) != (len(wanted.classes), wanted.classes[0][0]):
        raise InputError(
            f"{file} is not {wanted.name}: its {len(names)} classes start with "
            f"{', '.join(names[:3])}. Check data.source."
        )


def _decode(cell: Any, wanted: ImageSet, file: Path) -> bytes:
    from PIL import Image

    channels, height, width = wanted.shape
    try:
        with Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "WEBP", "JPEG")) as image:
            if image.size != (width, height):
                raise InputError(
                    f"{file} is not {wanted.name}: it has an image of {image.width}x{image.height} "
                    f"pixels, not {width}x{height}."
                )
            return image.convert("RGB" if channels == 3 else "L").tobytes()
    except (OSError, SyntaxError, TypeError, KeyError, Image.DecompressionBombError):
        raise InputError(
            f"{file} has a cell in its column {wanted.image_column} that is not a whole image."
        ) from None
