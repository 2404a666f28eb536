"""Excel workbooks. A cell counts as its value, not as its format shows it: 12% is 0.12."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from fedmix_common import limits
from fedmix_common.data.files.header import SAMPLE_ROWS, find_header
from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import RawDataset, Request
from fedmix_common.data.files.raw_table import RawTable
from fedmix_common.data.files.review import read_tables
from fedmix_common.data.names import listed, positions
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data


def read_workbooks(root: Path, files: list[Path], request: Request) -> RawDataset:
    return read_tables(read_worksheet, files, request)


def read_worksheet(file: Path, data: Data) -> RawTable:
    try:
        _check_size(file)
        with CalamineWorkbook.from_path(file) as book:
            sheet = _chosen(file, book, data)
            values = sheet.to_python(preserve_errors=True)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {file} as a workbook: {error}.") from None
    source, (top, left) = f"{file}, sheet {sheet.name!r}", sheet.start or (0, 0)
    cells = [[_text(value) for value in row] for row in values]
    merged = [
        (range(first[0] - top, last[0] - top + 1), first[1] - left, last[1] > first[1])
        for first, last in sheet.merged_cell_ranges
        if 0 <= first[0] - top < len(cells) and 0 <= first[1] - left < len(cells[0])
    ]
    for rows, column, _ in merged:  # a value that spans rows holds for each
        for row in cells[rows.start : rows.stop]:
            row[column] = cells[rows.start][column]

    sample = {top + n: row for n, row in enumerate(cells[:SAMPLE_ROWS], 1) if any(row)}
    header_row, header = find_header(source, sample, data)
    start = max(0, header_row - top)
    for rows, column, is_wide in merged:
        if is_wide and rows.stop > start and (text := cells[rows.start][column]):
            raise InputError(
                f"{source}, row {top + rows.start + 1}: {text[:60]!r} is merged across columns. "
                "Unmerge it, or remove the row if it is a note."
            )
    columns = [
        pa.chunked_array([[row[index] for row in cells[start:]]], pa.string())
        for index in range(len(header))
    ]
    typed = [
        name
        for index, name in enumerate(header)
        if any(isinstance(cell := row[index], float) and cell % 1 for row in values[start:])
    ]
    numbers = top + 1 + np.arange(start, len(cells))
    return RawTable.below_header(source, header, columns, numbers, data, typed=typed)


def _chosen(file: Path, book: CalamineWorkbook, data: Data) -> CalamineSheet:
    tabs = [tab for tab in book.sheets_metadata if tab.typ == SheetTypeEnum.WorkSheet]
    names = [tab.name for tab in tabs]
    if data.sheet is not None:
        if (index := positions([data.sheet], names)[0]) < 0:
            raise InputError(
                f"{file} has no sheet {data.sheet!r} for data.sheet. It has {listed(names)}."
            )
        return book.get_sheet_by_name(names[index], load_merged_cells=True)
    shown = (tab.name for tab in tabs if tab.visible == SheetVisibleEnum.Visible)
    sheets = (book.get_sheet_by_name(name, load_merged_cells=True) for name in shown)
    filled = [sheet for sheet in sheets if sheet.start is not None]
    if not filled:
        raise InputError(f"{file} is empty.")
    if len(filled) > 1:
        raise UnsettledError(
            f"{file} has the sheets {listed(sheet.name for sheet in filled)}. Name the right one.",
            sheet=max(filled, key=lambda sheet: sheet.height).name,
        )
    return filled[0]


def _text(value: Any) -> str:
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, float):
        return f"{value:.15g}"  # all that Excel keeps
    return str(value).strip()


def _check_size(file: Path) -> None:
    """A sheet is held as a whole rectangle, so one far-off cell could fill the memory."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.TABLE_BYTES:
            raise InputError(f"{file} is past the limit of {limits.TABLE_BYTES >> 30} GiB of text.")
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            if corner:
                width = sum((letter - 64) * 26**n for n, letter in enumerate(corner[1][::-1]))
                if width * int(corner[2]) > limits.SHEET_CELLS:
                    raise InputError(
                        f"{file} has a sheet that reaches cell {b''.join(corner.groups()).decode()}"
                        f"; the limit is {limits.SHEET_CELLS:,} cells. Save its data as a CSV."
                    )
