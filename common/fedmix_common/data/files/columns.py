"""What a table's column holds, going by its name and its cells."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.description import MAX_CATEGORIES
from fedmix_common.data.files.raw_dataset import Array, Named, Request
from fedmix_common.data.files.raw_table import RawTable, matches
from fedmix_common.data.files.spellings import check_spellings
from fedmix_common.data.names import key_of

FEW = 20  # so few distinct values say nothing about whether a column identifies its rows
_IDENTIFIER = re.compile(
    r"\b(id|uid|uuid|guid|mrn|ssn|e ?mail|passport|surname|dob)\b"
    r"|^((first|last|full|given|family|patient|customer|user) ?)?name$"
    r"|^(patient|subject|record|customer|user|account|phone) ?(id|no|number)$"
    r"|^(phone|address|date of birth|birth ?date)$"
)
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAY, _YEAR = r"[0-3]?\d", r"(1[89]|2\d)?\d\d"
DATE = re.compile(
    rf"(?i)([a-z]+, )?((1[89]|2\d)\d\d[-/.][01]?\d[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_DAY}\.?[- ]?{_MONTH}[- ]?{_YEAR}|{_MONTH} {_DAY},? {_YEAR})([T, ]+\d\d?:\d\d.*)?"
)
LEADING_ZERO = re.compile(r"0\d{2,}")
# For pyarrow, in which \pZ is any space and \pS any symbol.
_LOOKS_NUMERIC = r"^[\pS\pZ(+-]*[.,]?\d[\d.,\pZ'\x{2019}]*([eE][-+]?\d+)?[\pS\pZ%)-]*$"
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)|#{4,}")


def numeric_share(samples: Sequence[pa.ChunkedArray]) -> float | None:
    """How much of a column looks like numbers, over its files, or None if it is empty."""
    shares = [matches(sample, _LOOKS_NUMERIC).mean() for sample in samples if len(sample)]
    return float(np.mean(shares)) if shares else None


def share_like(samples: Sequence[pa.ChunkedArray], pattern: re.Pattern[str]) -> float:
    """Of about a hundred cells a file. pyarrow would compile the pattern anew for each column."""
    cells = [cell for some in samples for cell in some[:: len(some) // 100 + 1].to_pylist()]
    return sum(bool(pattern.fullmatch(cell)) for cell in cells) / max(1, len(cells))


def words_of(name: str) -> str:
    return key_of(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name))


def names_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(words_of(name)))


def counts_rows(numbers: Array) -> bool:
    return len(numbers) > FEW and bool((np.diff(np.sort(numbers)) == 1).all())


def too_varied(distinct: int, count: int) -> bool:
    return distinct > MAX_CATEGORIES or distinct > max(FEW, count / 2)


def named(columns: Sequence[pa.ChunkedArray], request: Request) -> Named:
    """Missing cells have the empty name."""
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks]).fill_null("")
    values = cells.unique()
    names = Named.of(values.to_pylist(), request.data.spellings)
    return names.take(pc.index_in(cells, values).to_numpy())


def check_names(table: RawTable, key: str, request: Request) -> None:
    """Refuse cells that would wrongly become a class, category or owner, or wrongly share one."""
    values = table.texts(key).drop_null().unique().to_pylist()
    if errors := [value for value in values if _SPREADSHEET_ERROR.fullmatch(value)]:
        faulty = pc.is_in(table.cells[key], pa.array(errors)).to_numpy()
        problem = "is a formula's error. Correct it, or count it as empty."
        raise table.error(key, faulty, problem, missing=errors)
    check_spellings(values, f"{table.source}, column {table.names[key]!r}", request)
