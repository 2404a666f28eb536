"""What a table's column holds, going by its name and its cells."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.description import MAX_CATEGORIES
from fedmix_common.data.files.contents import Named, Request
from fedmix_common.data.files.sheet import LOOKS_NUMERIC, Sheet, matches
from fedmix_common.data.files.spellings import check_spellings
from fedmix_common.data.names import key_of

FEW = 20  # so few distinct values say nothing about whether a column identifies its rows
_IDENTIFIER = re.compile(
    r"\b(id|uid|uuid|guid|mrn|ssn|e ?mail|passport|surname|dob)\b"
    r"|^((first|last|full|given|family|patient|customer|user) ?)?name$"
    r"|^(patient|subject|record|customer|user|account|phone) ?(id|no|number)$"
    r"|^(phone|address|date of birth|birth ?date)$"
)
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])\pL*\.?"
_DAY, _YEAR = r"[0-3]?\d", r"(1[89]|2\d)?\d\d"
DATE = (
    rf"(?i)^(\pL+, )?((1[89]|2\d)\d\d[-/.][01]?\d[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_DAY}\.?[- ]?{_MONTH}[- ]?{_YEAR}|{_MONTH} {_DAY},? {_YEAR})([T, ]+\d\d?:\d\d.*)?$"
)
_SPREADSHEET_ERROR = r"^(#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)|#{4,})$"


def share_of(samples: Sequence[pa.ChunkedArray], pattern: str = LOOKS_NUMERIC) -> float | None:
    """How much of a column matches, over its files, or None if it is empty."""
    shares = [matches(sample, pattern).mean() for sample in samples if len(sample)]
    return float(np.mean(shares)) if shares else None


def names_identifier(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name)
    return bool(_IDENTIFIER.search(key_of(words)))


def too_varied(distinct: int, count: int) -> bool:
    return distinct > MAX_CATEGORIES or distinct > max(FEW, count / 2)


def named(columns: Sequence[pa.ChunkedArray], request: Request) -> Named:
    """Missing cells have the empty name."""
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks]).fill_null("")
    values = cells.unique()
    names = Named.of(values.to_pylist(), request.data.spellings)
    return names.take(pc.index_in(cells, values).to_numpy())


def check_names(sheet: Sheet, key: str, request: Request) -> None:
    """Refuse cells that would wrongly become a class, category or owner, or wrongly share one."""
    values = pa.chunked_array([sheet.texts(key).drop_null().unique()])
    if errors := values.filter(matches(values, _SPREADSHEET_ERROR)).to_pylist():
        problem = "is a formula's error. Correct it, or count it as empty."
        raise sheet.error(
            key, matches(sheet.cells[key], _SPREADSHEET_ERROR), problem, missing=errors
        )
    check_spellings(values.to_pylist(), f"{sheet.source}, column {sheet.names[key]!r}", request)
