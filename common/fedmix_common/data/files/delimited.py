"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fedmix_common.data.files.contents import Array, Contents, Request
from fedmix_common.data.files.sheet import Sheet
from fedmix_common.data.files.tables import table_contents
from fedmix_common.errors import InputError

_DELIMITERS = "\t;|,"  # a comma is the likeliest to stand inside a cell, so it loses a tie
_SAMPLE_LINES = 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


def read_delimited(root: Path, files: list[Path], request: Request) -> Contents:
    return table_contents([read_sheet(file) for file in files], request)


def read_sheet(file: Path) -> Sheet:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text, or holds NUL bytes. Save it as 'CSV UTF-8'.")
    lines = re.split(r"(?<=\n)", text, maxsplit=_SAMPLE_LINES)
    try:
        samples = {mark: _sample(lines[:_SAMPLE_LINES], mark) for mark in _DELIMITERS}
    except csv.Error as error:
        raise InputError(f"Cannot read {file} as a table: {error}.") from None
    delimiter = max(samples, key=lambda mark: _regularity(samples[mark]))
    header_line, header = _header(file, samples[delimiter])
    body = "".join(lines[header_line:])
    if not body.strip():
        raise InputError(f"{file} has no rows below its header.")
    columns, rows = _parse(file, body, delimiter, len(header), header_line + 1)

    blank = np.logical_and.reduce([pc.equal(column, "").to_numpy() for column in columns])
    repeated = np.logical_and.reduce(
        [pc.equal(column, name).to_numpy() for column, name in zip(columns, header, strict=True)]
    )
    kept = ~(blank | repeated)  # files that were joined end to end repeat the header
    if not kept.any():
        raise InputError(f"{file} has no rows below its header.")
    columns = [column.filter(kept) for column in columns]
    return Sheet(str(file), header, columns, rows[kept], point_is_decimal=delimiter != ";")


def _sample(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The first rows that are not empty, by the line on which each ends."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


def _regularity(sample: dict[int, list[str]]) -> int:
    """How many rows a delimiter splits into the same number of cells."""
    widths = Counter(len(row) for row in sample.values() if len(row) > 1)
    return max(widths.values(), default=0)


def _header(file: Path, sample: dict[int, list[str]]) -> tuple[int, list[str]]:
    """The first row that is about as full as the rest. Titles above it fill a cell or two."""
    if not sample:
        raise InputError(f"{file} is empty.")
    filled = {line: sum(map(bool, row)) for line, row in sample.items()}
    usual = Counter(filled.values()).most_common(1)[0][0]
    width = Counter(map(len, sample.values())).most_common(1)[0][0]
    for line, row in sample.items():
        unnamed_index = not row[0]
        if filled[line] + unnamed_index >= usual and (len(row) > 1 or width == 1):
            break
    if _is_record(row, [other for number, other in sample.items() if number > line]):
        raise InputError(f"{file}, row {line}: expected column names. Add a header row.")
    return line, [*row, *[""] * (width - len(row))]


def _is_record(row: list[str], below: list[list[str]]) -> bool:
    """Numbers can be names, such as years, but not all of them, nor beside a value from below."""
    names = [name for name in row if name]
    words = {index: name for index, name in enumerate(row) if name and not _NUMBER.fullmatch(name)}
    if not words:
        return names != [str(index) for index in range(len(names))]  # as pandas numbers columns
    return len(words) < len(names) and any(
        other != row and other[index : index + 1] == [word]
        for index, word in words.items()
        for other in below
    )


def _parse(
    file: Path, body: str, delimiter: str, width: int, first_row: int
) -> tuple[list[pa.ChunkedArray], Array]:
    """Every cell as trimmed text, and each row's number as a spreadsheet shows it."""
    odd_rows = []

    def note(row: arrow_csv.InvalidRow) -> str:
        odd_rows.append(row)
        return "skip" if _is_filler(row.text, delimiter) else "error"

    names = [str(index) for index in range(width)]
    try:
        table = arrow_csv.read_csv(
            io.BytesIO(body.encode()),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not odd_rows or _is_filler(odd_rows[-1].text, delimiter):
            raise InputError(f"Cannot read {file} as a table: {error}") from None
        row = odd_rows[-1]
        raise InputError(
            f"{file}, row {first_row + row.number - 1}: {row.actual_columns} cells under a header "
            f"of {width}. Remove the row if it is a note, and quote cells that hold {delimiter!r}."
        ) from None
    skipped = [row.number - 1 for row in odd_rows]
    rows = first_row + np.delete(np.arange(len(table) + len(skipped)), skipped)
    return [pc.utf8_trim_whitespace(column) for column in table.columns], rows


def _is_filler(line: str, delimiter: str) -> bool:
    return not line.strip(f" \t\x1a{delimiter}") or line.startswith("#")
