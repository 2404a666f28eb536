"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import gzip
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fedmix_common import limits
from fedmix_common.data.files.header import SAMPLE_ROWS, Sample, find_header
from fedmix_common.data.files.raw_dataset import Array, RawDataset, Request
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.files.review import read_tables
from fedmix_common.data.files.texts import undecodable
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

_DELIMITERS = "\t;|,"  # a comma is the likeliest to stand inside a cell, so it loses a tie
_NO_DELIMITER = "\x1f"
_BLOCK = 2**20


def read_delimited(root: Path, files: list[Path], request: Request) -> RawDataset:
    return read_tables(read_table, files, request)


def read_table(file: Path, data: Data) -> RawTable:
    pieces = _pieces(file, data)
    lines = list(islice(pieces, SAMPLE_ROWS))
    try:
        samples = {mark: _sample(lines, mark) for mark in _DELIMITERS}
    except csv.Error as error:
        raise InputError(f"Cannot read {file} as a table: {error}.") from None
    delimiter = max(samples, key=lambda mark: _regularity(samples[mark]))
    sample = samples[delimiter]
    if 2 * _regularity(sample) < len(sample) and len(next(iter(sample.values()))) == 1:
        delimiter, sample = _NO_DELIMITER, _sample(lines, _NO_DELIMITER)  # one column, of texts
    header_line, header = find_header(str(file), sample, data)
    body = pa.BufferOutputStream()
    for piece in chain(lines[header_line:], pieces):
        body.write(piece.encode())
        if body.tell() > limits.TABLE_BYTES:
            raise InputError(f"{file} is past the limit of {limits.TABLE_BYTES >> 30} GiB of text.")
    if not body.tell():
        raise InputError(f"{file} has no rows below its header.")
    columns, rows = _parse(file, body.getvalue(), delimiter, len(header), header_line + 1)
    usual_mark = "," if delimiter == ";" else "."
    return RawTable.below_header(str(file), header, columns, rows, data, usual_mark=usual_mark)


def _pieces(file: Path, data: Data) -> Iterator[str]:
    """The first lines one by one, then blocks of whole lines."""
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding=data.encoding or "utf-8") as stream:
            for index in count():
                block = stream.read(_BLOCK) if index >= SAMPLE_ROWS else ""
                line = stream.readline(limits.LINE_CHARACTERS)
                if not (piece := block + line):
                    return
                if "\0" in piece:
                    raise undecodable(file, data)
                if len(line) == limits.LINE_CHARACTERS:
                    raise InputError(
                        f"{file} has a line past the limit of {len(line):,} characters. "
                        "A table has one record a line."
                    )
                yield piece if index else piece.removeprefix("\ufeff")
    except UnicodeError:
        raise undecodable(file, data) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"Cannot unpack {file}: {error}.") from None


def _sample(lines: list[str], delimiter: str) -> Sample:
    """The first rows that are not empty, by the line on which each ends."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


def _regularity(sample: Sample) -> int:
    """How many rows a delimiter splits into the same number of cells."""
    widths = Counter(len(row) for row in sample.values() if len(row) > 1)
    return max(widths.values(), default=0)


def _parse(
    file: Path, body: pa.Buffer, delimiter: str, width: int, first_row: int
) -> tuple[list[pa.ChunkedArray], Array]:
    """Every cell as trimmed text, and each row's number as a spreadsheet shows it."""
    odd_rows = []

    def note(row: arrow_csv.InvalidRow) -> str:
        odd_rows.append(row)
        return "skip" if _is_filler(row.text, delimiter) else "error"

    names = [str(index) for index in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body),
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
