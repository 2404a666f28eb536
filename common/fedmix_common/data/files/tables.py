"""A table's input columns, and how they become numbers."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.files.columns import check_names, named, numeric_share
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.problems import Problems
from fedmix_common.data.files.prose import holds_text
from fedmix_common.data.files.raw_dataset import BATCH_VALUES, Array, Inputs, Named, Request
from fedmix_common.data.files.raw_table import MISSING, RawTable
from fedmix_common.data.names import by_key, key_of, listed
from fedmix_common.data.schema import Column, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data


class Table(Inputs):
    kind = "array"
    shape = ()
    words_count_as_empty = False  # in a column that the run reads as numbers

    def __init__(self, tables: list[RawTable], not_inputs: set[str], request: Request) -> None:
        self.tables, self.request = tables, request
        self.source = tables[0].source
        self.names = {key: name for key, name in tables[0].names.items() if key not in not_inputs}
        self.numbers = cache(self._numbers)
        self.texts = cache(self._texts)
        self._kind = cache(self._find_kind)
        self.samples = cache(lambda key: [table.sample(key) for table in tables])
        self._declared = by_key(request.data.categories)
        ignored = set(map(key_of, [*(request.data.ignore or ()), *(request.data.text or ())]))
        for table in tables:
            table.inputs = self.names.keys() - ignored - self._declared.keys()

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def kinds(self, data: Data) -> dict[str, str]:
        """Each input column's key, and whether it holds a number, a category, text or nothing."""
        ignored = set(map(key_of, data.ignore or ()))
        return {key: self._kind(key) for key in self.names if key not in ignored}

    @property
    def variant(self) -> str:
        has_named_gaps = any(
            str(name).lower() in MISSING and pc.index(table.cells[key], str(name)).as_py() >= 0
            for key in self._declared.keys() & self.names.keys()
            for name in filter(None, self._declared[key])
            for table in self.tables
        )
        is_typed = any(table.was_outvoted for table in self.tables)
        return (self.request.data.decimal or "") + "gaps" * has_named_gaps + "typed" * is_typed

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        columns = schema.columns or self._unnamed_columns(schema)
        if lacking := [column.name for column in columns if key_of(column.name) not in self.names]:
            raise InputError(f"{self.source} lacks columns that the run needs: {listed(lacking)}.")
        if not (columns := tuple(column for column in columns if not column.is_text)):
            return
        values, problems = [], Problems(self.request.data)
        for column in columns:
            with problems.noted():
                values.append(self._values(column))
        problems.refuse(without="ignore")  # the run needs every one of them
        width = sum(column.width for column in columns)
        fill = np.array(schema.mean if schema.columns else np.mean(schema.mean))
        step = max(1, BATCH_VALUES // max(1, width))
        for start in range(0, len(self), step):
            batch = np.column_stack(
                [
                    cells[start : start + step]
                    if column.categories is None
                    else cells[start : start + step, None] == np.arange(column.width)
                    for column, cells in zip(columns, values, strict=True)
                ]
            )
            yield np.where(np.isnan(batch), fill, batch).reshape(len(batch), *schema.input_shape)

    def prose(self, name: str) -> list[str]:
        return [text for table in self.tables for text in table.cells[key_of(name)].to_pylist()]

    def identities(self) -> Iterable[bytes]:
        for table in self.tables:
            cells = [table.cells[key] for key in sorted(table.cells)]
            for rows in pc.binary_join_element_wise(*cells, "\x1f").cast(pa.binary()).chunks:
                yield from rows.to_pylist()

    def _find_kind(self, key: str) -> str:
        if key in self._declared:
            return "category"
        share = numeric_share(self.samples(key))
        kind = "empty" if share is None else "number" if share >= 0.5 else "category"
        may_be_text = kind == "category" or key in map(key_of, self.request.data.text or ())
        return "text" if may_be_text and holds_text(self.tables, key) else kind

    def _values(self, column: Column) -> Array:
        key = key_of(column.name)
        if column.categories is None:
            is_empty = self.words_count_as_empty and self._kind(key) != "number"
            return np.full(len(self), np.nan) if is_empty else self.numbers(key)
        texts = self.texts(key)
        indices = texts.among(column.categories)
        if unknown := np.count_nonzero(indices < 0) - texts.counts()[""]:
            notice(f"{unknown} values of {column.name!r} are no category of the run.")
        if self.request.schema:  # otherwise all columns have been checked
            for table in self.tables:
                check_names(table, key, self.request)
        return indices

    def _unnamed_columns(self, schema: DataSchema) -> tuple[Column, ...]:
        """A run on arrays, such as the digits, has no names to go by."""
        if schema.kind == "text" or len(self.names) != np.prod(schema.input_shape):
            raise InputError(
                f"{self.source} has {len(self.names)} input columns, but the run's inputs are "
                f"{schema.kind}s of shape {schema.input_shape}."
            )
        return tuple(Column(name=name) for name in self.names.values())

    def _numbers(self, key: str) -> Array:
        return np.concatenate([table.numbers(key) for table in self.tables])

    def _texts(self, key: str) -> Named:
        """Missing cells have the empty name, which is always among the names."""
        columns = [table.texts(key, self._declared.get(key, ())) for table in self.tables]
        return named([pa.chunked_array([[""]]), *columns], self.request).take(slice(1, None))
