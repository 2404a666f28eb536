"""Parquet files: plain tables, or images in the Hugging Face layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmix_common.data.files.header import check_width
from fedmix_common.data.files.pictures import Pictures
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import RawDataset, Request, check_records
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.files.review import table_dataset
from fedmix_common.data.hugging_face import class_names_in, images_in
from fedmix_common.data.names import absent, listed
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data


def read_parquet(root: Path, files: list[Path], request: Request) -> RawDataset:
    try:
        layout = pq.read_schema(files[0])
        tables = [_table(file, request.data) for file in files]
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {root} as Parquet: {error}") from None
    if request.data.label is None and not request.is_regression:
        request = request.changed(label=_marked_label(class_names_in(layout.metadata), request))
    images = [field.name for field in layout if _is_image(field)]
    if len(images) > 1:
        raise InputError(f"{files[0]} has several image columns: {listed(images)}. Keep one.")
    if not images:
        return table_dataset(tables, request)
    dataset = table_dataset(tables, request, has_inputs=False)

    def read() -> Iterator[tuple[str, bytes]]:
        for file, table in zip(files, tables, strict=True):
            yield from images_in(file, images[0], table.rows - 1)

    return replace(dataset, inputs=Pictures(len(dataset), read, request.data.bit_depth))


def _table(file: Path, data: Data) -> RawTable:
    """Every column but the images, as text, so that both kinds of table mean the same."""
    with pq.ParquetFile(file) as parquet:
        layout, count = parquet.schema_arrow, parquet.metadata.num_rows
        check_records(file, count)
        check_width(str(file), len(layout), data)
        fields = [f for f in layout if not _is_image(f) and not f.name.startswith("__index_level")]
        nested = [field.name for field in fields if pa.types.is_nested(field.type)]
        if unread := absent(nested, data.ignore or ()):
            raise UnsettledError(
                f"{file} has lists in {listed(unread)}. Save arrays as an .npz, or leave them out.",
                ignore=[*(data.ignore or ()), *unread],
            )
        if not count:
            raise InputError(f"{file} has no rows.")
        stored = parquet.read([field.name for field in fields if field.name not in nested])
    class_names, columns = class_names_in(layout.metadata), []
    for name, cells in zip(stored.column_names, stored.columns, strict=True):
        if name in class_names:
            cells = pc.take(class_names[name], pc.if_else(pc.less(cells, 0), None, cells))
        columns.append(pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null(""))
    typed = [f.name for f in fields if pa.types.is_floating(f.type) or pa.types.is_decimal(f.type)]
    return RawTable(
        str(file), stored.column_names, columns, np.arange(1, count + 1), data, typed=typed
    )


def _is_image(field: pa.Field) -> bool:
    return bool(pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)


def _marked_label(class_names: dict[str, list[str]], request: Request) -> str | None:
    if request.schema and len(class_names) > 1:
        classes = set(request.schema.classes)
        return max(class_names, key=lambda column: len(classes & set(class_names[column])))
    return next(iter(class_names)) if len(class_names) == 1 else None
