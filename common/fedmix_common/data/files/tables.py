"""Tables: which column is the label, which are inputs, and how those become numbers."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.description import MAX_CATEGORIES
from fedmix_common.data.files.contents import (
    BATCH_VALUES,
    Array,
    Contents,
    Inputs,
    Named,
    Request,
)
from fedmix_common.data.files.sheet import Sheet
from fedmix_common.data.names import key_of, listed
from fedmix_common.data.schema import Column, DataSchema
from fedmix_common.errors import InputError

log = logging.getLogger("fedmix")

_LABEL_NAMES = ("label", "labels", "class", "target", "outcome", "diagnosis", "y")
_IDENTIFIER = re.compile(
    r"\b(id|uid|uuid|guid|mrn|ssn|e ?mail|passport|surname|dob)\b"
    r"|^((first|last|full|given|family|patient|customer|user) ?)?name$"
    r"|^(patient|subject|record|customer|user|account|phone) ?(id|no|number)$"
    r"|^(phone|address|date of birth|birth ?date)$"
)
_SUMMARY_ROW = r"(?i)^(grand |sub)?(totals?|sum)\b:?$"
_FEW = 20  # so few distinct values say nothing about whether a column identifies its rows


class Table(Inputs):
    kind = "array"
    shape = ()

    def __init__(self, sheets: list[Sheet], not_inputs: set[str]) -> None:
        self._sheets = sheets
        self.source = sheets[0].source
        self.names = {key: name for key, name in sheets[0].names.items() if key not in not_inputs}
        self.numbers = cache(self._numbers)
        self.texts = cache(self._texts)

    def __len__(self) -> int:
        return sum(map(len, self._sheets))

    def holds_numbers(self, key: str) -> bool | None:
        """None for an empty column."""
        shares = [s for sheet in self._sheets if (s := sheet.numeric_share(key)) is not None]
        return sum(shares) / len(shares) >= 0.5 if shares else None

    def identifies(self, key: str, kind: str) -> bool:
        """Whether the column's name or variety suggests that it tells who a row is."""
        if _names_identifier(self.names[key]):
            return True
        if kind == "category":
            texts = self.texts(key)
            return _too_varied(len(texts.names) - 1, len(self) - texts.counts()[""])
        return len(self) > _FEW and bool((np.diff(np.sort(self.numbers(key))) == 1).all())

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        columns = schema.columns or self._unnamed_columns(schema)
        if lacking := [column.name for column in columns if key_of(column.name) not in self.names]:
            raise InputError(f"{self.source} lacks columns that the run needs: {listed(lacking)}.")
        values = [self._values(column) for column in columns]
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

    def identities(self) -> Iterable[bytes]:
        for sheet in self._sheets:
            cells = [sheet.cells[key] for key in sorted(sheet.cells)]
            for rows in pc.binary_join_element_wise(*cells, "\x1f").cast(pa.binary()).chunks:
                yield from rows.to_pylist()

    def _values(self, column: Column) -> Array:
        key = key_of(column.name)
        if column.categories is None:
            return self.numbers(key)
        texts = self.texts(key)
        indices = texts.among(column.categories)
        if unknown := np.count_nonzero(indices < 0) - texts.counts()[""]:
            log.info("%d values of %r are no category of the run.", unknown, column.name)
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
        return np.concatenate([sheet.numbers(key) for sheet in self._sheets])

    def _texts(self, key: str) -> Named:
        """Missing cells have the empty name, which is always among the names."""
        named = _named([pa.chunked_array([[""]]), *(sheet.texts(key) for sheet in self._sheets)])
        return Named(named.names, named.codes[1:])


def table_contents(sheets: list[Sheet], request: Request) -> Contents:
    first, sizes = sheets[0], [len(sheet) for sheet in sheets]
    for sheet in sheets[1:]:
        if different := sorted(sheet.names.keys() ^ first.names.keys()):
            raise InputError(
                f"Only one of {first.source} and {sheet.source} has {listed(different)}."
            )
    for sheet in sheets:
        _refuse_summary_row(sheet)
    if not request.labelled:
        not_inputs = set() if request.schema and request.schema.columns else set(_LABEL_NAMES)
        return Contents(Table(sheets, not_inputs), None, sizes)
    label = _column(first, request.label, "data.label") if request.label else _obvious_label(first)
    group = _column(first, request.group, "data.group") if request.group else ""
    owners = _filled(sheets, group, "owner") if group else None
    table = Table(sheets, {label, group})
    labels = _filled(sheets, label, "label")
    if request.schema is None:
        _refuse_unless_classes(labels, first, label)
    return Contents(table, labels, sizes, owners, first.names[label])


def _column(sheet: Sheet, name: str, setting: str) -> str:
    if key_of(name) not in sheet.names:
        raise InputError(
            f"{sheet.source} has no column {name!r} for {setting}. "
            f"It has {listed(sheet.names.values(), 30)}."
        )
    return key_of(name)


def _obvious_label(sheet: Sheet) -> str:
    candidates = [key for key in sheet.names if key in _LABEL_NAMES]
    if len(candidates) > 1 and "y" in candidates:
        candidates.remove("y")
    if not candidates:
        texts = [key for key in sheet.names if sheet.numeric_share(key) == 0]
        candidates = texts if texts == list(sheet.names)[-1:] else []
    if len(candidates) != 1:
        raise InputError(
            f"{sheet.source}: which column is the label? Say so with --set data.label=NAME. "
            f"It has {listed(sheet.names.values(), 30)}."
        )
    log.info("The label of %s is column %r.", sheet.source, sheet.names[candidates[0]])
    return candidates[0]


def _refuse_unless_classes(labels: Named, sheet: Sheet, key: str) -> None:
    name = sheet.names[key]
    measured = len(labels.names) > _FEW and any(
        re.fullmatch(r"-?\d*[.,]\d+", n) for n in labels.names
    )
    is_identifier = _names_identifier(name) and not re.match("class|label|category", key)
    if measured or is_identifier or _too_varied(len(labels.names), len(labels.codes)):
        raise InputError(
            f"{sheet.source}: column {name!r} looks like an identifier or a measurement, not "
            "like classes. Name the label column with data.label."
        )


def _filled(sheets: list[Sheet], key: str, role: str) -> Named:
    columns = [sheet.texts(key) for sheet in sheets]
    for sheet, cells in zip(sheets, columns, strict=True):
        if cells.null_count:
            problem = f"is no {role}. Fill it in, or remove the row."
            raise sheet.error(key, cells.is_null().to_numpy(), problem)
    return _named(columns)


def _named(columns: list[pa.ChunkedArray]) -> Named:
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks]).fill_null("")
    spellings = cells.unique()
    named = Named.of(spellings.to_pylist())
    return Named(named.names, named.codes[pc.index_in(cells, spellings).to_numpy()])


def _refuse_summary_row(sheet: Sheet) -> None:
    for key, cells in sheet.cells.items():
        if re.match(_SUMMARY_ROW, last := cells[-1].as_py()):
            same = pc.equal(cells, last).to_numpy()
            if same.sum() == 1:
                raise sheet.error(key, same, "marks a row of totals, not a record. Remove the row.")


def _names_identifier(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name)
    return bool(_IDENTIFIER.search(key_of(words)))


def _too_varied(distinct: int, count: int) -> bool:
    return distinct > MAX_CATEGORIES or distinct > max(_FEW, count / 2)
