"""One file's cells, as text under column names, and the numbers that the text spells."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.files.contents import Array
from fedmix_common.data.names import key_of, tidy
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import MAX_VALUE

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"]
_MISSING_NUMBER = [*_MISSING, "none", "-", "\u2013", "\u2014", ".", "n.a."]  # may be categories
# Regular expressions for pyarrow, in which \pZ is any space and \pS any symbol.
_SPACED_THOUSANDS = r"(\d)[\pZ'\x{2019}](\d{3})"
_LOOKS_NUMERIC = r"^[\pS\pZ(+-]*[.,]?\d[\d.,\pZ'\x{2019}]*([eE][-+]?\d+)?[\pS\pZ%)-]*$"


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


_STYLES = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Sheet:
    def __init__(
        self,
        source: str,
        header: list[str],
        columns: list[pa.ChunkedArray],
        rows: Array,
        *,
        point_is_decimal: bool = True,
    ) -> None:
        self.source = source
        self.rows = rows
        self.names: dict[str, str] = {}
        self.cells: dict[str, pa.ChunkedArray] = {}
        self._point_is_decimal = point_is_decimal
        for index, (name, cells) in enumerate(zip(header, columns, strict=True)):
            key = key_of(name)
            if key in ("", "unnamed: 0"):
                # pandas and R write their row index without a name, and spreadsheets pad rows.
                if index and pc.any(pc.not_equal(cells, "")).as_py():
                    raise InputError(f"{source}: column {index + 1} has no name in the header row.")
            elif key in self.names:
                raise InputError(f"{source} has two columns named {name!r}. Rename one.")
            else:
                self.names[key], self.cells[key] = tidy(name), cells

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, key: str, faulty: Array, problem: str) -> InputError:
        """Names the first cell that is `faulty`."""
        index = int(faulty.argmax())
        return InputError(
            f"{self.source}, row {self.rows[index]}, column {self.names[key]!r}: "
            f"{self.cells[key][index].as_py()[:60]!r} {problem}"
        )

    def texts(self, key: str) -> pa.ChunkedArray:
        """The column's cells, null where one is missing."""
        return _without(self.cells[key], _MISSING)

    def numeric_share(self, key: str) -> float | None:
        """How much of the column looks like numbers, or None if it is empty."""
        cells = _without(self.cells[key], _MISSING_NUMBER).drop_null()
        sample = cells.take(np.arange(0, len(cells), len(cells) // 5000 + 1))
        share: float | None = pc.mean(pc.match_substring_regex(sample, _LOOKS_NUMERIC)).as_py()
        return share

    def numbers(self, key: str) -> Array:
        """The column in float64, NaN where a cell is missing."""
        cells = _without(self.cells[key], _MISSING_NUMBER)
        values = None
        if not self._may_hold_thousands(cells):
            with suppress(pa.ArrowInvalid):
                values = pc.cast(cells, pa.float64())
        if values is None:
            decimal = self._decimal_mark(key)
            cells = pc.replace_substring(_plain(cells), "," if decimal == "." else ".", "")
            values = pc.cast(pc.replace_substring(cells, ",", "."), pa.float64())
        numbers: Array = values.to_numpy()
        if (huge := np.abs(numbers) > MAX_VALUE).any():
            raise self.error(key, huge, "is too large. Correct it, or leave the cell empty.")
        return numbers

    @staticmethod
    def _may_hold_thousands(cells: pa.ChunkedArray) -> bool:
        """Whether the first cells with a point all look like 1.234."""
        pointed = cells.filter(pc.match_substring(cells, "."))[:100]
        return len(pointed) > 0 and bool(_matches(pointed, _STYLES[","]).all())

    def _decimal_mark(self, key: str) -> str:
        misfits = self._misfits[key]
        marks = [mark for mark in _STYLES if not misfits[mark].any()]
        if not marks:
            raise self.error(
                key,
                min(misfits.values(), key=np.count_nonzero),
                "is not a plain number like the rest. Correct it or empty the cell; or list the "
                "column in data.categories or data.ignore.",
            )
        marked = _matches(self.cells[key], "[.,]")
        if len(marks) == 1 or not marked.any():
            return marks[0]
        # 1,234 and 1.234 can be read either way, unless other columns show the file's style.
        shown = {
            mark
            for other in self._misfits.values()
            for mark, rival in (".,", ",.")
            if other[rival].any() and not other[mark].any()
        }
        if len(shown) == 1:
            return shown.pop()
        if self._point_is_decimal and not _matches(self.cells[key], ",").any():
            return "."
        raise self.error(
            key,
            marked,
            "may hold a decimal mark or a thousands separator. Save the file with commas between "
            "cells, decimal points and no thousands separators.",
        )

    @cached_property
    def _misfits(self) -> dict[str, dict[str, Array]]:
        """For each column and decimal mark, the cells that are no number in that style."""
        misfits = {}
        for key, column in self.cells.items():
            cells = _plain(_without(column, _MISSING_NUMBER))
            present = cells.is_valid().to_numpy()
            misfits[key] = {
                mark: present & ~_matches(cells, pattern) for mark, pattern in _STYLES.items()
            }
        return misfits


def _without(cells: pa.ChunkedArray, missing: list[str]) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(missing)), None, cells)


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    for _ in range(2):  # neighbouring groups of thousands share a digit
        cells = pc.replace_substring_regex(cells, _SPACED_THOUSANDS, r"\1\2")
    return pc.replace_substring(cells, "\u2212", "-")


def _matches(cells: pa.ChunkedArray, pattern: str) -> Array:
    matches: Array = pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy()
    return matches
