"""Hugging Face's Parquet layout: class names in the metadata, and an image's file in a struct."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedmix_common.errors import InputError


def class_names_in(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """The names behind each column of class indices."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature["names"] for name, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def images_in(file: Path, column: str, rows: np.ndarray) -> Iterator[tuple[str, bytes]]:
    """Where each image in the ascending `rows` is, for messages, and its file's bytes."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    start = 0
    try:
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(64, columns=[column], use_threads=False):
                wanted = rows[slice(*rows.searchsorted([start, start + len(batch)]))].tolist()
                cells = pc.struct_field(batch[column], "bytes").to_pylist() if wanted else []
                for row in wanted:
                    yield f"in row {row + 1} of {file}", cells[row - start] or b""
                start += len(batch)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InputError(f"Cannot read the images in {file}: {error}") from None
