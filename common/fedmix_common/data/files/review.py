"""From sheets to contents. All that stands in the way is found at once, for one message."""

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
from fedmix_common.data.files.raw_dataset import Named, RawDataset, Request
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
        sheets = [read(file, request.data) for file in files]
    except UnsettledError as error:
        # The columns' names or the sheet are in doubt. Try the suggestion, to see what else is.
        problems = Problems(request.data)
        problems.add(error.problem, **error.settings)
        if request.schema is None:
            with suppress(InputError), problems.noted():
                read_tables(read, files, request.changed(**error.settings))
        problems.refuse()
        raise
    return table_dataset(sheets, request)


def table_dataset(
    sheets: list[RawTable], request: Request, *, has_inputs: bool = True
) -> RawDataset:
    """Without `has_inputs`, the sheets only label other inputs, such as images."""
    data, problems = request.data, Problems(request.data)
    sheets = _alike(sheets, request, problems)
    first = sheets[0]
    for sheet in sheets:
        with problems.noted():
            _refuse_summary_row(sheet)
    if not request.labelled:
        problems.refuse()
        schema = request.schema
        not_inputs = {key_of(schema.label)} if schema and schema.columns else {*label.LABEL_NAMES}
        return RawDataset(Table(sheets, not_inputs, request), None, [*map(len, sheets)])

    if has_inputs and len(first.names) == 1:
        raise InputError(
            f"{first.source} has only the column {listed(first.names.values())}. It needs inputs "
            "and a label, with commas, semicolons, tabs or | between the cells."
        )
    key, labels, owners = _label_key(first, request, problems), None, None
    group = _column(first, data.group, "data.group") if data.group else ""
    all_rows = [sheet.rows for sheet in sheets]
    if key:
        labels = _labels(sheets, key, request, problems)
    if group:
        with problems.noted():
            owners = _owners(sheets, group, request)
    table = Table(sheets, {key, group}, request)
    if has_inputs and request.schema is None:
        _review_inputs(table, problems)
    problems.refuse()
    kept = [np.isin(rows, sheet.rows) for rows, sheet in zip(all_rows, sheets, strict=True)]
    return RawDataset(
        table, labels, [*map(len, sheets)], owners, first.names[key], labelled_rows=kept
    )


def _alike(sheets: list[RawTable], request: Request, problems: Problems) -> list[RawTable]:
    """The sheets, or the likeliest one if their columns differ."""
    main = max(sheets, key=lambda s: (part_in(Path(s.source).name) == "train", len(s.names)))
    odd = [sheet for sheet in sheets if sheet.names.keys() != main.names.keys()]
    for sheet in odd:
        lacks, adds = (
            listed(one.names[key] for key in one.names if key not in other.names)
            for one, other in ((main, sheet), (sheet, main))
        )
        details = " and ".join(filter(None, [lacks and f"lacks {lacks}", adds and f"has {adds}"]))
        is_path = request.data.source == "files" and not request.schema
        problems.add(
            f"Unlike {main.source}, {sheet.source} {details}. Make the files alike, move that one "
            "out of the folder, or give the path of one file.",
            **({"path": main.source} if is_path and Path(main.source).exists() else {}),
        )
    return [main] if odd else sheets


def _column(sheet: RawTable, name: str, setting: str) -> str:
    if key_of(name) not in sheet.names:
        raise InputError(
            f"{sheet.source} has no column {name!r} for {setting}. "
            f"It has {listed(sheet.names.values(), 30)}."
        )
    return key_of(name)


def _label_key(sheet: RawTable, request: Request, problems: Problems) -> str:
    """If it is not obvious, the suggested one, so that the other columns can be reviewed."""
    if request.data.label:
        return _column(sheet, request.data.label, "data.label")
    candidates = label.label_candidates(sheet, request.data)
    if len(candidates) == 1:
        notice(
            f"The label of {sheet.source} is column {sheet.names[candidates[0]]!r}.", logging.INFO
        )
        return candidates[0]
    question = label.question(sheet, candidates)
    problems.add(question.problem, **question.settings)
    return key_of(question.settings.get("label", ""))


def _labels(sheets: list[RawTable], key: str, request: Request, problems: Problems) -> Named:
    for sheet in sheets:
        with problems.noted():
            label.skip_unlabelled(sheet, key, request)
        with problems.noted():
            columns.check_names(sheet, key, request)
    labels = columns.named([sheet.texts(key, request.classes) for sheet in sheets], request)
    if request.schema is None:
        with problems.noted():
            _refuse_long_names(sheets[0], key, labels.names)
            label.check_classes(labels, sheets, key, request.data)
    return labels


def _owners(sheets: list[RawTable], key: str, request: Request) -> Named:
    cells = [sheet.texts(key, ["NA"]) for sheet in sheets]  # a region, as often as not
    for sheet, column in zip(sheets, cells, strict=True):
        if column.null_count:
            problem = "is no owner. Fill it in, or remove the row."
            raise sheet.error(key, column.is_null().to_numpy(), problem)
        columns.check_names(sheet, key, request)
    return columns.named(cells, request)


def _review_inputs(table: Table, problems: Problems) -> None:
    data = table.request.data
    kinds, declared = table.kinds(data), by_key(data.categories)
    for sheet in table.sheets:
        _refuse_second_header(sheet, [key for key in kinds if kinds[key] == "number"])
    unusable: dict[str, list[str]] = {"dates": [], "identifiers and free text": []}
    for key, kind in kinds.items():
        with problems.noted():
            if key not in declared and columns.share_like(table.samples(key), columns.DATE) > 0.5:
                unusable["dates"].append(table.names[key])
            elif _identifies(table, key, kind):
                unusable["identifiers and free text"].append(table.names[key])
            else:
                _review_input(table, key, kind)
    if sum(map(len, unusable.values())) == len(kinds):
        problems.add(f"{table.source} has no column to use as an input besides the label.")
    for what, names in unusable.items():
        if names:
            problems.add(
                f"{table.source}: {what} are not used as inputs, and {listed(names, 30)} looks "
                "like one. Remove the column, or leave it out.",
                ignore=names,
            )
    if empty := [table.names[key] for key in kinds if kinds[key] == "empty"]:
        notice(f"{table.source} has no values in column {listed(empty)}.")


def _review_input(table: Table, key: str, kind: str) -> None:
    values = table.texts(key).names if kind == "category" else ()
    _refuse_long_names(table.sheets[0], key, values, ignore=[table.names[key]])
    if kind == "category":
        for sheet in table.sheets:
            columns.check_names(sheet, key, table.request)
    elif columns.share_like(table.samples(key), columns.LEADING_ZERO):
        notice(
            f"Column {table.names[key]!r} has leading zeros, and is read as a number. "
            "If it holds codes, list them in data.categories."
        )


def _identifies(table: Table, key: str, kind: str) -> bool:
    """Whether the column's name or variety suggests that it tells who a row is."""
    if columns.names_identifier(table.names[key]):
        return True
    if kind == "category":
        texts = table.texts(key)
        return columns.too_varied(len(texts.names) - 1, len(table) - texts.counts()[""])
    steps = np.diff(np.sort(table.numbers(key)))
    return len(table) > columns.FEW and bool((steps == 1).all())


def _refuse_long_names(
    sheet: RawTable, key: str, values: tuple[str, ...], **settings: object
) -> None:
    name = sheet.names[key]
    if len(longest := max([name, *values], key=len)) > MAX_NAME_LENGTH:
        what = "name" if longest == name else "value"
        raise UnsettledError(
            f"{sheet.source}: column {listed([name])} has a {what} of {len(longest)} characters; "
            f"the limit is {MAX_NAME_LENGTH}. Shorten it.",
            **settings,
        )


def _refuse_second_header(sheet: RawTable, numeric: list[str]) -> None:
    """Such as a row of units. No setting should hide it, since it is no record."""
    tops = [sheet.cells[key][:2].to_pylist() for key in numeric[:20]]
    words = [top for top in tops if len(top) == 2 and top[0].lower() not in MISSING_NUMBER]
    if len(words) > 1 and not any(re.match(r"\W*\d", top[0]) or top[0] == top[1] for top in words):
        raise InputError(
            f"{sheet.source}, row {sheet.rows[0]}: {listed(top[0] for top in words)} looks like a "
            "second header, not like numbers. Remove the row."
        )


def _refuse_summary_row(sheet: RawTable) -> None:
    for key, cells in sheet.cells.items():
        if re.match(_SUMMARY_ROW, last := cells[-1].as_py()):
            same = pc.equal(cells, last).to_numpy()
            if same.sum() == 1:
                raise sheet.error(key, same, "marks a row of totals, not a record. Remove the row.")
