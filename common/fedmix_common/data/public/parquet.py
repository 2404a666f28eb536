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
from fedmix_common.data.corpus import Decoded, positions_of
from fedmix_common.data.hugging_face import class_names_in, images_in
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

    _check_columns(file, columns)
    try:
        for batch in _open(file).iter_batches(8192, columns=columns, use_threads=False):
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
    import pyarrow as pa
    import pyarrow.compute as pc

    pixels, labels, owners, in_test, decoded = bytearray(), [], [], [], []
    for file in files:
        _check_classes(wanted, file)
        columns = [wanted.label_column, *filter(None, [wanted.owner_column])]
        _check_columns(file, [wanted.image_column, *columns])
        if not (parts := list(batches(file, columns))):
            continue
        table = pa.Table.from_batches(parts)
        is_drawn = np.ones(len(table), bool)
        if wanted.owner_column:
            names = table[wanted.owner_column].cast("string")
            if only_owners is not None and not is_test(file):
                is_drawn = pc.is_in(names, pa.array(only_owners)).to_numpy()
            owners += names.filter(is_drawn).to_pylist()
        labels += table[wanted.label_column].filter(is_drawn).to_pylist()
        for where, content in images_in(file, wanted.image_column, np.flatnonzero(is_drawn)):
            pixels += _decode(content, wanted, where)
        in_test += [is_test(file)] * len(table)
        decoded += is_drawn.tolist()
    positions = positions_of(~np.array(in_test, bool))[np.array(decoded, bool)]
    channels, height, width = wanted.shape
    x = np.frombuffer(pixels, np.uint8).reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    named = np.array(owners, object) if wanted.owner_column else None
    return Decoded(x, np.array(labels), positions < 0, named, positions)


def _check_columns(file: Path, columns: list[str]) -> None:
    found = column_names(file)
    if missing := [name for name in columns if name not in found]:
        raise InputError(
            f"{file} has no column {missing[0]}, only {', '.join(found)}. Check data.source."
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


def _decode(content: bytes, wanted: ImageSet, where: str) -> bytes:
    from PIL import Image

    channels, height, width = wanted.shape
    try:
        with Image.open(io.BytesIO(content), formats=("PNG", "WEBP", "JPEG")) as image:
            if image.size != (width, height):
                raise InputError(
                    f"This is not {wanted.name}: the image {where} has "
                    f"{image.width}x{image.height} pixels, not {width}x{height}."
                )
            return image.convert("RGB" if channels == 3 else "L").tobytes()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"The cell {where} is not a whole image.") from None
