"""Parquet files: plain tables, or images in the Hugging Face layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmix_common.data.files.contents import Contents, Request
from fedmix_common.data.files.pictures import Pictures
from fedmix_common.data.files.sheet import Sheet
from fedmix_common.data.files.tables import table_contents
from fedmix_common.data.hugging_face import class_names_in
from fedmix_common.data.names import listed
from fedmix_common.errors import InputError


def read_parquet(root: Path, files: list[Path], request: Request) -> Contents:
    try:
        layout = pq.read_schema(files[0])
        sheets = [_sheet(file) for file in files]
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {root} as Parquet: {error}") from None
    if request.label is None:
        request = replace(request, label=_marked_label(class_names_in(layout.metadata), request))
    contents = table_contents(sheets, request)
    images = [field.name for field in layout if _is_image(field)]
    if len(images) > 1:
        raise InputError(f"{files[0]} has several image columns: {listed(images)}. Keep one.")
    if not images:
        return contents
    return replace(contents, inputs=Pictures(len(contents), lambda: _images(files, images[0])))


def _sheet(file: Path) -> Sheet:
    """Every column but the images, as text, so that both kinds of table mean the same."""
    with pq.ParquetFile(file) as parquet:
        layout, count = parquet.schema_arrow, parquet.metadata.num_rows
        fields = [f for f in layout if not _is_image(f) and not f.name.startswith("__index_level")]
        if nested := [field.name for field in fields if pa.types.is_nested(field.type)]:
            raise InputError(f"{file} has lists in {listed(nested)}. Save arrays as an .npz.")
        if not count:
            raise InputError(f"{file} has no rows.")
        table = parquet.read([field.name for field in fields])
    class_names, columns = class_names_in(layout.metadata), []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name in class_names:
            cells = pc.take(class_names[name], pc.if_else(pc.less(cells, 0), None, cells))
        columns.append(pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null(""))
    return Sheet(str(file), table.column_names, columns, np.arange(1, count + 1))


def _is_image(field: pa.Field) -> bool:
    return bool(pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)


def _marked_label(class_names: dict[str, list[str]], request: Request) -> str | None:
    if request.schema and len(class_names) > 1:
        classes = set(request.schema.classes)
        return max(class_names, key=lambda column: len(classes & set(class_names[column])))
    return next(iter(class_names)) if len(class_names) == 1 else None


def _images(files: list[Path], column: str) -> Iterator[tuple[str, bytes]]:
    for file in files:
        row = 0
        try:
            with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
                for batch in parquet.iter_batches(64, columns=[column]):
                    for content in pc.struct_field(batch[column], "bytes").to_pylist():
                        row += 1
                        yield f"in row {row} of {file}", content or b""
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"Cannot read the images in {file}: {error}") from None
