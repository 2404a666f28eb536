from datetime import date

import openpyxl
import pytest

from fedmix_common.errors import InputError
from support.own_files import advice, labels, read


@pytest.fixture
def book(tmp_path):
    def write(rows, merge=(), formats=None, **others):
        book = openpyxl.Workbook()
        for name, content in {"Sheet": rows, **others}.items():
            sheet = book[name] if name in book else book.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "lists" else "visible"
            for row in content:
                sheet.append(row)
        for cells in merge:
            book["Sheet"].merge_cells(cells)
        for cell, shown in (formats or {}).items():
            book["Sheet"][cell].number_format = shown
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def test_titles_margins_and_formats_make_no_difference(book):
    rows = [
        [],
        [None, "Trial 7"],
        [None, "Exported", date(2024, 1, 1)],
        [None, "dose", "rate", "smokes", "label"],
        [None, 1.125, 0.25, True, 1],
        [],
        [None, 2000, 0.5, False, 2.0],
    ]
    files = read(book(rows, ["B2:E2"], {"C5": "0%", "B7": "#,##0.00 €"}))
    assert files.records.x.tolist() == [[1.125, 0.25, 0, 1], [2000, 0.5, 1, 0]]
    assert labels(files) == ["1", "2"]


def test_one_of_several_sheets_must_be_named(book):
    rows = [["id", "a", "label"], [1, 1, "x"], [2, 2, "y"]]
    assert len(read(book(rows, blank=[], lists=[["x"]]), ignore=["id"]).records) == 2
    path = book([["About this file"]], **{"2024": rows})
    keys = advice(path, "sheets 'Sheet', '2024'")
    assert keys == {"sheet": "2024", "ignore": ["id"]}
    assert labels(read(path, **keys)) == ["x", "y"]
    with pytest.raises(InputError, match="no sheet 'other'"):
        read(path, sheet="other")


def test_dates_and_error_cells_are_named(book):
    rows = [
        ["seen", "ratio", "town", "label"],
        [date(2024, 1, 1), 1.5, "Oslo", "x"],
        [date(2024, 1, 1), "#DIV/0!", "#REF!", "y"],
        [date(2024, 1, 2), "#N/A", "Oslo", "y"],
        [date(2024, 1, 2), 2.5, "Oslo", "y"],
    ]
    path = book(rows)
    keys = advice(path, "sheet 'Sheet', row 3, column 'ratio': '#DIV/0!'")
    assert keys == {"missing": ["#DIV/0!", "#REF!"], "ignore": ["seen"]}
    assert read(path, **keys).records.x.tolist() == [[1.5, 1], [2, 0], [2, 1], [2.5, 1]]


def test_text_among_typed_numbers_does_not_set_their_decimal_mark(book):
    files = read(book([["a", "label"], [1.125, "x"], ["\u22122.500", "y"]]))
    assert files.records.x.tolist() == [[1.125], [-2.5]]
    with pytest.raises(InputError, match="row 3, column 'a': '2,5'"):
        read(book([["a", "label"], [1.125, "x"], ["2,5", "y"]]))


def test_leading_zeros_are_not_lost_silently(book, caplog):
    path = book([["zip", "label"], ["01234", "07"], ["20095", 7]])
    assert labels(read(path, **advice(path, "'07', '7'"))) == ["07", "7"]
    assert "'zip' has leading zeros" in caplog.text


def test_merged_cells_hold_for_each_row_that_they_span(book):
    rows = [
        ["label", "Pressure", None, "age"],
        [None, "high", "low", None],
        ["x", 120, 80, 30],
        [None, 130, 85, None],
        ["y", 140, 90, 50],
    ]
    merged = ["A1:A2", "B1:C1", "D1:D2", "A3:A4", "D3:D4"]
    files = read(book(rows, merged))
    assert [column.name for column in files.schema.columns] == ["high", "low", "age"]
    assert (files.records.x[1].tolist(), labels(files)) == ([130, 85, 30], ["x", "x", "y"])
    with pytest.raises(InputError, match="row 5: '140' is merged across columns"):
        read(book(rows, [*merged, "B5:C5"]))


def test_formulas_that_were_never_calculated_are_noticed(book, caplog):
    read(book([["a", "twice", "label"], [1, "=2*A2", "x"], [2, "=2*A3", "y"]]))
    assert "no values in column 'twice'" in caplog.text


def test_a_broken_or_boundless_workbook_is_refused(tmp_path):
    (tmp_path / "book.xlsx").write_text("a,label\n")
    with pytest.raises(InputError, match="as a workbook"):
        read(tmp_path / "book.xlsx")
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="XFD1048576; the limit"):
        read(tmp_path / "book.xlsx")
