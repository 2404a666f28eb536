"""From tables to a data set. All that stands in the way is found at once, for one message."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from fedmix_common.data.description import MAX_NAME_LENGTH
from fedmix_common.data.files import columns, label
from fedmix_common.data.files.listing import part_in
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.problems import Problems, UnsettledError
from fedmix_common.data.files.raw_dataset import Labels, Named, RawDataset, Request
from fedmix_common.data.files.raw_table import MISSING_NUMBER, RawTable
from fedmix_common.data.files.tables import Table
from fedmix_common.data.names import by_key, key_of, listed
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

_SUMMARY_ROW = r"(?i)^(grand |sub)?(totals?|sum)\b:?$"


def read_tables(
    read: Callable[[Path, Data], RawTable], files: list[Path], request: Request
) -> RawDataset:
    try:
        tables = [read(file, request.data) for file in files]
    except UnsettledError as error:
        # The columns' names or the worksheet are in doubt. Try the suggestion, to see what else is.
        problems = Problems(request.data)
        problems.add(error.problem, **error.settings)
        if request.schema is None:
            with suppress(InputError), problems.noted():
                read_tables(read, files, request.changed(**error.settings))
        problems.refuse()
        raise
    return table_dataset(tables, request)


def table_dataset(
    tables: list[RawTable], request: Request, *, has_inputs: bool = True
) -> RawDataset:
    """Without `has_inputs`, the tables only label other inputs, such as images."""
    data, problems = request.data, Problems(request.data)
    tables = _alike(tables, request, problems)
    first = tables[0]
    for table in tables:
        with problems.noted():
            _refuse_summary_row(table)
    if not request.labelled:
        problems.refuse()
        schema = request.schema
        not_inputs = {key_of(schema.label)} if schema and schema.columns else {*label.LABEL_NAMES}
        return RawDataset(Table(tables, not_inputs, request), None, [*map(len, tables)])

    if has_inputs and len(first.names) == 1:
        raise InputError(
            f"{first.source} has only the column {listed(first.names.values())}. It needs inputs "
            "and a label, with commas, semicolons, tabs or | between the cells."
        )
    key, owners = _label_key(first, request, problems), None
    labels: Labels | None = None
    group = _column(first, data.group, "data.group") if data.group else ""
    all_rows = [table.rows for table in tables]
    for table in tables if key else ():
        with problems.noted():
            label.skip_unlabelled(table, key, request)
    if key and not request.is_regression:
        labels = _classes(tables, key, request, problems)
    if group:
        with problems.noted():
            owners = _owners(tables, group, request)
    inputs = Table(tables, {key, group}, request)
    if key and request.is_regression:  # only now, since the inputs may show the decimal mark
        with problems.noted():
            labels = label.read_numbers(tables, key, request)
    if has_inputs and request.schema is None:
        _review_inputs(inputs, problems)
    problems.refuse()
    kept = [np.isin(rows, table.rows) for rows, table in zip(all_rows, tables, strict=True)]
    return RawDataset(
        inputs, labels, [*map(len, tables)], owners, first.names[key], labelled_rows=kept
    )


def _alike(tables: list[RawTable], request: Request, problems: Problems) -> list[RawTable]:
    """The tables, or the likeliest one if their columns differ."""
    main = max(tables, key=lambda s: (part_in(Path(s.source).name) == "train", len(s.names)))
    odd = [table for table in tables if table.names.keys() != main.names.keys()]
    for table in odd:
        lacks, adds = (
            listed(one.names[key] for key in one.names if key not in other.names)
            for one, other in ((main, table), (table, main))
        )
        details = " and ".join(filter(None, [lacks and f"lacks {lacks}", adds and f"has {adds}"]))
        is_path = request.data.source == "files" and not request.schema
        problems.add(
            f"Unlike {main.source}, {table.source} {details}. Make the files alike, move that one "
            "out of the folder, or give the path of one file.",
            **({"path": main.source} if is_path and Path(main.source).exists() else {}),
        )
    return [main] if odd else tables


def _column(table: RawTable, name: str, setting: str) -> str:
    if key_of(name) not in table.names:
        raise InputError(
            f"{table.source} has no column {name!r} for {setting}. "
            f"It has {listed(table.names.values(), 30)}."
        )
    return key_of(name)


def _label_key(table: RawTable, request: Request, problems: Problems) -> str:
    """If it is not obvious, the suggested one, so that the other columns can be reviewed."""
    if request.data.label:
        return _column(table, request.data.label, "data.label")
    candidates = label.label_candidates(table, request.data)
    if len(candidates) == 1:
        notice(
            f"The label of {table.source} is column {table.names[candidates[0]]!r}.", logging.INFO
        )
        return candidates[0]
    question = label.question(table, candidates)
    problems.add(question.problem, **question.settings)
    return key_of(question.settings.get("label", ""))


def _classes(tables: list[RawTable], key: str, request: Request, problems: Problems) -> Named:
    for table in tables:
        with problems.noted():
            columns.check_names(table, key, request)
    labels = columns.named([table.texts(key, request.classes) for table in tables], request)
    if request.schema is None:
        with problems.noted():
            _refuse_long_names(tables[0], key, labels.names)
            label.check_classes(labels, tables, key, request.data)
    return labels


def _owners(tables: list[RawTable], key: str, request: Request) -> Named:
    cells = [table.texts(key, ["NA"]) for table in tables]  # a region, as often as not
    for table, column in zip(tables, cells, strict=True):
        if column.null_count:
            problem = "is no owner. Fill it in, or remove the row."
            raise table.error(key, column.is_null().to_numpy(), problem)
        columns.check_names(table, key, request)
    return columns.named(cells, request)


def _review_inputs(inputs: Table, problems: Problems) -> None:
    data = inputs.request.data
    kinds, declared = inputs.kinds(data), by_key(data.categories)
    for table in inputs.tables:
        _refuse_second_header(table, [key for key in kinds if kinds[key] == "number"])
    for name in data.text or ():
        _column(inputs.tables[0], name, "data.text")
    unusable: dict[str, list[str]] = {"dates": [], "identifiers": []}
    for key, kind in kinds.items():
        with problems.noted():
            if kind == "text":
                notice(f"Column {inputs.names[key]!r} is read as free text.", logging.INFO)
            elif (
                key not in declared and columns.share_like(inputs.samples(key), columns.DATE) > 0.5
            ):
                unusable["dates"].append(inputs.names[key])
            elif _identifies(inputs, key, kind):
                unusable["identifiers"].append(inputs.names[key])
            else:
                _review_input(inputs, key, kind)
    if sum(map(len, unusable.values())) == len(kinds):
        problems.add(f"{inputs.source} has no column to use as an input besides the label.")
    for what, names in unusable.items():
        if names:
            may_be_text = what == "identifiers" and any(
                kinds[key_of(name)] == "category" for name in names
            )
            problems.add(
                f"{inputs.source}: {what} are not used as inputs, and {listed(names, 30)} looks "
                "like one. Remove the column, or leave it out."
                + " If it holds messages or notes, list it in data.text."
                * may_be_text,
                ignore=names,
            )
    if empty := [inputs.names[key] for key in kinds if kinds[key] == "empty"]:
        notice(f"{inputs.source} has no values in column {listed(empty)}.")


def _review_input(inputs: Table, key: str, kind: str) -> None:
    values = inputs.texts(key).names if kind == "category" else ()
    _refuse_long_names(inputs.tables[0], key, values, ignore=[inputs.names[key]])
    if kind == "category":
        for table in inputs.tables:
            columns.check_names(table, key, inputs.request)
    elif columns.share_like(inputs.samples(key), columns.LEADING_ZERO):
        notice(
            f"Column {inputs.names[key]!r} has leading zeros, and is read as a number. "
            "If it holds codes, list them in data.categories."
        )


def _identifies(inputs: Table, key: str, kind: str) -> bool:
    """Whether the column's name or variety suggests that it tells who a row is."""
    if columns.names_identifier(inputs.names[key]):
        return True
    if kind == "category":
        texts = inputs.texts(key)
        return columns.too_varied(len(texts.names) - 1, len(inputs) - texts.counts()[""])
    return columns.counts_rows(inputs.numbers(key))


def _refuse_long_names(
    table: RawTable, key: str, values: tuple[str, ...], **settings: object
) -> None:
    name = table.names[key]
    if len(longest := max([name, *values], key=len)) > MAX_NAME_LENGTH:
        what = "name" if longest == name else "value"
        raise UnsettledError(
            f"{table.source}: column {listed([name])} has a {what} of {len(longest)} characters; "
            f"the limit is {MAX_NAME_LENGTH}. Shorten it.",
            **settings,
        )


def _refuse_second_header(table: RawTable, numeric: list[str]) -> None:
    """Such as a row of units. No setting should hide it, since it is no record."""
    tops = [table.cells[key][:2].to_pylist() for key in numeric[:20]]
    words = [top for top in tops if len(top) == 2 and top[0].lower() not in MISSING_NUMBER]
    if len(words) > 1 and not any(re.match(r"\W*\d", top[0]) or top[0] == top[1] for top in words):
        raise InputError(
            f"{table.source}, row {table.rows[0]}: {listed(top[0] for top in words)} looks like a "
            "second header, not like numbers. Remove the row."
        )


def _refuse_summary_row(table: RawTable) -> None:
    for key, cells in table.cells.items():
        if re.match(_SUMMARY_ROW, last := cells[-1].as_py()):
            same = pc.equal(cells, last).to_numpy()
            if same.sum() == 1:
                raise table.error(key, same, "marks a row of totals, not a record. Remove the row.")
