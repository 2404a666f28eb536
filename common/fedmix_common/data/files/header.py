"""Which row of a table names its columns."""

import re
from collections import Counter
from itertools import takewhile

from fedmix_common import limits
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.names import key_of
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

SAMPLE_ROWS = 200
NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")

Sample = dict[int, list[str]]  # the first rows that are not empty, by their number


def find_header(source: str, sample: Sample, data: Data) -> tuple[int, list[str]]:
    """The row that the records follow, which may be 0, and the columns' names."""
    if not sample:
        raise InputError(f"{source} is empty.")
    width = Counter(map(len, sample.values())).most_common(1)[0][0]
    check_width(source, width, data)
    number, row = _first_full_row(sample, width)
    if data.columns:
        declared = set(map(key_of, data.columns))
        if 2 * sum(key_of(name) in declared for name in row) <= len(row):
            if len(data.columns) != width:
                raise InputError(
                    f"{source} has {width} columns, but data.columns names {len(data.columns)}."
                )
            titles = [*takewhile(lambda number: len(sample[number]) < width, sample)]
            if titles:
                notice(f"Skipping {source} up to row {titles[-1]}, as titles with too few cells.")
            return max(titles, default=0), data.columns
    elif data.columns is None and _is_record(row, [sample[n] for n in sample if n > number]):
        raise UnsettledError(
            f"{source}, row {number}: expected column names, but it looks like a record. Name the "
            "columns in data.columns, or set data.columns=[] if that row does name them.",
            columns=[*(f"x{index}" for index in range(1, width)), "label"],
        )
    return number, [*row, *[""] * (width - len(row))]


def check_width(source: str, width: int, data: Data) -> None:
    not_inputs = 3 + len(data.ignore or ())  # a row index, the label and the owner
    if width - not_inputs > limits.TABLE_COLUMNS:
        raise InputError(
            f"{source} has {width:,} columns; the limit is {limits.TABLE_COLUMNS:,}. "
            "Save wider inputs as an .npz."
        )


def _first_full_row(sample: Sample, width: int) -> tuple[int, list[str]]:
    """The first row that is about as full as the rest. Titles above it fill a cell or two."""
    filled = {number: sum(map(bool, row)) for number, row in sample.items()}
    usual = Counter(filled.values()).most_common(1)[0][0]
    for number, row in sample.items():
        unnamed_index = not row[0]
        if filled[number] + unnamed_index >= usual and (len(row) > 1 or width == 1):
            break
    return number, row


def _is_record(row: list[str], below: list[list[str]]) -> bool:
    """Numbers can be names, such as years, but not all of them. Names seldom recur as values."""
    names = [name for name in row if name]
    words = {index: name for index, name in enumerate(row) if name and not NUMBER.fullmatch(name)}
    if not words:
        return names != [str(index) for index in range(len(names))]  # as pandas numbers columns
    others = [other for other in below if other != row]  # joined files repeat their header
    recurring = sum(
        any(other[index : index + 1] == [word] for other in others) for index, word in words.items()
    )
    if len(words) < len(names):
        return recurring > 0
    repeats = len(below) - len(others)
    has_numbers = any(NUMBER.fullmatch(cell) for other in others[:1] for cell in other)
    return not has_numbers and (2 * recurring > len(words) or repeats > max(2, len(below) / 10))
