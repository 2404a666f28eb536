"""Which column of a table is the label, and whether it holds classes or numbers."""

import re

import numpy as np
import pyarrow.compute as pc

from fedmix_common.data.files.columns import (
    FEW,
    counts_rows,
    named,
    names_identifier,
    numeric_share,
    too_varied,
)
from fedmix_common.data.files.header import NUMBER
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.problems import UnsettledError, as_option
from fedmix_common.data.files.prose import holds_text
from fedmix_common.data.files.raw_dataset import Named, Numbers, Request
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.names import by_key, key_of, listed
from fedmix_common.experiment.data import Data

LABEL_NAMES = ("label", "labels", "class", "target", "outcome", "diagnosis", "y")


def label_candidates(table: RawTable, data: Data, *, by_name: bool = False) -> list[str]:
    """The columns that look like the label. `y` may also be a coordinate, so it has rivals."""
    keys = list(table.names)
    if by_their_name := [key for key in keys if key in LABEL_NAMES and key != "y"]:
        return by_their_name
    if by_name:
        return []
    texts = [key for key in keys if numeric_share([table.sample(key)]) == 0]
    if prose := [key for key in texts if holds_text([table], key)]:
        keys, texts = ([key for key in some if key not in prose] for some in (keys, texts))
        if len(keys) <= 1:
            return keys
    last_text = texts if texts == keys[-1:] and data.task != "regression" else []
    if "y" not in keys[:-1]:
        return ["y"] if "y" in keys else last_text
    spoken_for = {*map(key_of, [*(data.ignore or ()), data.group or ""]), *by_key(data.categories)}
    has_rival = (last_text or ("x" in keys and keys[-1] != "x")) and keys[-1] not in spoken_for
    return [keys[-1], "y"] if has_rival else ["y"]


def question(table: RawTable, candidates: list[str], context: str = "") -> UnsettledError:
    """Asks for the label, and suggests the likeliest column."""
    keys = list(table.names)
    counts = {key: pc.count_distinct(table.texts(key)).as_py() for key in keys}
    ends_first = dict.fromkeys([*keys[-1:], *keys])
    varied = [key for key in ends_first if counts[key] > 1 and not names_identifier(key)]
    if table.data.task == "regression":
        likely = candidates or [key for key in varied if _is_numeric([table], key)]
    else:
        likely = (
            candidates
            or [key for key in varied if counts[key] <= FEW]
            or [key for key in varied if not too_varied(counts[key], len(table))]
        )
    names = [table.names[key] for key in likely]
    is_numbered = any(map(NUMBER.fullmatch, table.names.values()))
    return UnsettledError(
        f"{table.source}{' ' if context else ':'}{context} which column is the label? "
        + (f"It may be {listed(names)}; check data.label below." if names else "Set data.label.")
        + ("" if names else f" It has {listed(table.names.values(), 30)}.")
        + (" If it has no header row, name its columns in data.columns." if is_numbered else ""),
        **({"label": names[0]} if names else {}),
    )


def skip_unlabelled(table: RawTable, key: str, request: Request) -> None:
    cells = table.number_cells(key) if request.is_regression else table.texts(key, request.classes)
    if not cells.null_count:
        return
    lacking = cells.is_null().to_numpy()
    if lacking.all():
        raise table.error(key, lacking, "is no label, and no other row has one. Check data.label.")
    if request.data.unlabelled == "skip":
        notice(f"Skipping {lacking.sum()} rows of {table.source} that have no label.")
        table.keep(~lacking)
        return
    problem = f"is no label ({lacking.sum()} rows have none). Fill them in, or skip them."
    if (text := table.cells[key][int(lacking.argmax())].as_py()) and not request.is_regression:
        classes = [*named([cells.drop_null()], request).names, text]
        if len(classes) <= FEW and all(len(name) == len(text) > 1 for name in classes):
            problem = "counts as no label. If it is a class, list it; if not, set "  # as in EU, NA
            raise table.error(key, lacking, problem + "data.unlabelled=skip.", classes=classes)
        listing = as_option("classes", classes) if len(classes) <= FEW else "data.classes"
        problem += f" If it is a class, list all with {listing}."
    raise table.error(key, lacking, problem, unlabelled="skip")


def check_classes(labels: Named, tables: list[RawTable], key: str, data: Data) -> None:
    name, count = tables[0].names[key], len(labels.names)
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in labels.names)
    is_sparse = not data.classes and 3 * count > len(labels.codes)
    measured = count > FEW and (
        has_fractions or (is_sparse and all(map(str.isdigit, labels.names)))
    )
    is_identifier = names_identifier(name) and not re.match("class|label|category", key)
    if measured or is_identifier or too_varied(count, len(labels.codes)):
        problem = (
            f"{tables[0].source}: column {name!r} looks like an identifier or a measurement, not "
            "like classes. Name the label column with data.label."
        )
        if _is_numeric(tables, key) and not is_identifier:
            raise UnsettledError(f"{problem} Or predict it as a number.", task="regression")
        raise UnsettledError(problem)
    alone = np.flatnonzero(np.bincount(labels.codes)[labels.codes] == 1)
    if len(alone) and len(labels.codes) > FEW:
        rows = np.concatenate([table.rows for table in tables])
        found = [f"{listed([labels.names[labels.codes[n]]])} in row {rows[n]}" for n in alone[:5]]
        notice(
            f"Column {name!r} has classes of one record: {', '.join(found)}. "
            "If that is a second header, a note or a slip, remove or correct it."
        )


def read_numbers(tables: list[RawTable], key: str, request: Request) -> Numbers:
    parts = []
    for table in tables:
        table.target = key
        parts.append(table.numbers(key))
        # `skip_unlabelled` has spoken of the usual gaps.
        if (faulty := np.isnan(parts[-1]) & table.number_cells(key).is_valid().to_numpy()).any():
            raise table.error(key, faulty, "is not a number. Correct it, or remove the row.")
    values, name = np.concatenate(parts), tables[0].names[key]
    if request.schema is None and (names_identifier(name) or counts_rows(values)):
        raise UnsettledError(
            f"{tables[0].source}: column {name!r} looks like an identifier, not like a "
            "measurement. Name the label column with data.label."
        )
    return Numbers(values)


def _is_numeric(tables: list[RawTable], key: str) -> bool:
    return (numeric_share([table.sample(key) for table in tables]) or 0) >= 0.5
