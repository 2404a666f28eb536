"""One file's cells, as text under column names, and the numbers that the text spells."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmix_common.data.files.problems import UnsettledError
from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.data.names import key_of, tidy
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import MAX_VALUE, Data

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"]
MISSING_NUMBER = [*MISSING, "none", "-", "\u2013", "\u2014", ".", "n.a."]  # may be categories
# Regular expressions for pyarrow, in which \pZ is any space and \p{Sc} a currency.
_SPACED_THOUSANDS = r"(\d)[\pZ'\x{2019}](\d{3})"
_UNIT = r"(?P<unit>[%\p{Sc}])"


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


_STYLES = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TYPED = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class RawTable:
    def __init__(
        self,
        source: str,
        header: list[str],
        columns: list[pa.ChunkedArray],
        rows: Array,
        data: Data,
        *,
        usual_mark: str = ".",
        typed: Collection[str] = (),
    ) -> None:
        """`typed` names the columns that the file holds as numbers, so that a point is decimal."""
        self.source, self.rows, self.data = source, rows, data
        self.names: dict[str, str] = {}
        self.cells: dict[str, pa.ChunkedArray] = {}
        self.inputs: set[str] = set()  # the columns that may be read as numbers
        self.target: str | None = None  # the label, if it is read as a number too
        self._usual_mark, self._typed = usual_mark, set(map(key_of, typed))
        self._misfits = cache(self._find_misfits)
        missing = pa.array(map(str, data.missing or ()), pa.string())
        for index, (name, cells) in enumerate(zip(header, columns, strict=True)):
            key = key_of(name)
            if key in ("", "unnamed: 0"):
                # pandas and R write their row index without a name, and spreadsheets pad rows.
                if index and pc.any(pc.not_equal(cells, "")).as_py():
                    raise InputError(f"{source}: column {index + 1} has no name in the header row.")
            elif key in self.names:
                raise InputError(f"{source} has two columns named {name!r}. Rename one.")
            else:
                self.names[key] = tidy(name)
                self.cells[key] = (
                    pc.if_else(pc.is_in(cells, missing), "", cells) if data.missing else cells
                )

    @classmethod
    def below_header(
        cls,
        source: str,
        header: list[str],
        columns: list[pa.ChunkedArray],
        rows: Array,
        data: Data,
        **options: Any,
    ) -> "RawTable":
        """Without empty rows, and without the header where files were joined end to end."""
        blank, repeated = (
            np.logical_and.reduce(
                [pc.equal(cells, text).to_numpy() for cells, text in zip(columns, row, strict=True)]
            )
            for row in ([""] * len(header), header)
        )
        if (blank | repeated).all():
            raise InputError(f"{source} has no rows below its header.")
        table = cls(source, header, columns, rows, data, **options)
        table.keep(~(blank | repeated))
        return table

    def __len__(self) -> int:
        return len(self.rows)

    def keep(self, kept: Array) -> None:
        if not kept.all():
            self.rows = self.rows[kept]
            self.cells = {key: cells.filter(kept) for key, cells in self.cells.items()}

    def drop(self, key: str) -> None:
        del self.names[key], self.cells[key]

    def error(self, key: str, faulty: Array, problem: str, **settings: Any) -> UnsettledError:
        """Names the first cell that is `faulty`."""
        index = int(faulty.argmax())
        return UnsettledError(
            f"{self.source}, row {self.rows[index]}, column {self.names[key][:60]!r}: "
            f"{self.cells[key][index].as_py()[:60]!r} {problem}",
            **settings,
        )

    def texts(self, key: str, known: Sequence[object] = ()) -> pa.ChunkedArray:
        """The column's cells, null where one is missing. A `known` name, even `NA`, never is."""
        names = {str(name).lower() for name in known} - {""}
        return _without(self.cells[key], [text for text in MISSING if text not in names])

    def number_cells(self, key: str) -> pa.ChunkedArray:
        """The column's cells, null where one stands for a missing number."""
        return _without(self.cells[key], MISSING_NUMBER)

    def sample(self, key: str) -> pa.ChunkedArray:
        """A few thousand of the column's cells that are not missing."""
        cells = self.number_cells(key).drop_null()
        return cells.take(np.arange(0, len(cells), len(cells) // 5000 + 1))

    def numbers(self, key: str) -> Array:
        """The column in float64, NaN where a cell is missing."""
        cells = self.number_cells(key)
        values = None
        if key in self._typed or (self.data.decimal != "," and not _may_hold_thousands(cells)):
            with suppress(pa.ArrowInvalid):
                values = pc.cast(cells, pa.float64())
        if values is None and key in self._typed:
            cells = pc.replace_substring(cells, "\u2212", "-")  # typed in by hand, as text
            if (faulty := cells.is_valid().to_numpy() & ~matches(cells, _TYPED)).any():
                raise self._not_numbers(key, faulty)
            values = pc.cast(cells, pa.float64())
        if values is None:
            decimal, (cells, unit) = self._decimal_mark(key), self._bare(key)
            cells = pc.replace_substring(cells, "," if decimal == "." else ".", "")
            values = pc.cast(pc.replace_substring(cells, ",", "."), pa.float64())
            values = pc.divide(values, 100) if unit == "%" else values
        numbers: Array = values.to_numpy()
        if (huge := np.abs(numbers) > MAX_VALUE).any():
            problem = "is too large. Correct it, or count it as empty."
            raise self.error(key, huge, problem, missing=self._values(key, huge)[:10])
        return numbers

    @property
    def was_outvoted(self) -> bool:
        """Whether release 0.1.0 read a typed 1.125 as 1125, because of a text column's commas."""
        return any(
            _may_hold_thousands(self.cells[key])
            and not self._misfits(key)[","].any()
            and set(self._shown.values()) == {","}
            for key in self._typed & self.inputs
        )

    def _decimal_mark(self, key: str) -> str:
        misfits = self._misfits(key)
        styles = [self.data.decimal] if self.data.decimal else list(_STYLES)
        marks = [mark for mark in styles if not misfits[mark].any()]
        if not marks:
            raise self._not_numbers(key, min((misfits[s] for s in styles), key=np.count_nonzero))
        marked = matches(self.cells[key], "[.,]")
        if len(marks) == 1 or not marked.any():
            return marks[0]
        # 1,234 and 1.234 can be read either way, unless other columns show the file's style.
        # One that is no input may hold anything, such as the list 1,2, so it can only confirm.
        shown = set(self._shown.values())
        trusted = {
            mark
            for other, mark in self._shown.items()
            if other not in self._typed and (other in self.inputs or mark == self._usual_mark)
        }
        if len(shown) == 1 and trusted:
            return shown.pop()
        if self._usual_mark == "." and shown != {","} and not matches(self.cells[key], ",").any():
            return "."
        problem = "may hold a decimal mark or a thousands separator. Check which mark is decimal."
        raise self.error(key, marked, problem, decimal=self._usual_mark)

    def _not_numbers(self, key: str, faulty: Array) -> UnsettledError:
        values = self._values(key, faulty)
        is_gap = len(values) <= 3 and not any(map(str.isdigit, "".join(values).replace("/0", "")))
        style = f" with the decimal mark {self.data.decimal!r}" if self.data.decimal else ""
        if key == self.target:
            problem = f"is not a plain number{style}, as regression needs. Correct it"
            if faulty.mean() > 0.5:
                return self.error(key, faulty, f"{problem}, or check data.label and data.task.")
            gaps = {"missing": values, "unlabelled": "skip"} if is_gap else {}
            return self.error(key, faulty, f"{problem}, or skip the row.", **gaps)
        return self.error(
            key,
            faulty,
            f"is not a plain number{style} like the rest. Correct it, or list it in data.missing; "
            "or list the column in data.categories or data.ignore.",
            **({"missing": values} if is_gap else {"ignore": [self.names[key]]}),
        )

    def _values(self, key: str, rows: Array) -> list[str]:
        values: list[str] = self.cells[key].filter(rows).unique().to_pylist()
        return values

    @cached_property
    def _shown(self) -> dict[str, str]:
        """The decimal mark of each column that fits only one."""
        return {
            key: mark
            for key in self.cells
            for mark, rival in (".,", ",.")
            if self._misfits(key)[rival].any() and not self._misfits(key)[mark].any()
        }

    def _find_misfits(self, key: str) -> dict[str, Array]:
        """For each decimal mark, the cells that are no number in that style."""
        cells, _ = self._bare(key)
        present = cells.is_valid().to_numpy()
        return {mark: present & ~matches(cells, pattern) for mark, pattern in _STYLES.items()}

    def _bare(self, key: str) -> tuple[pa.ChunkedArray, str | None]:
        """The cells without spaces between thousands, nor a % or currency that all of them have."""
        cells = self.number_cells(key)
        for _ in range(2):  # neighbouring groups of thousands share a digit
            cells = pc.replace_substring_regex(cells, _SPACED_THOUSANDS, r"\1\2")
        cells = pc.replace_substring(cells, "\u2212", "-")
        first = pc.extract_regex(cells.drop_null()[:1], _UNIT).drop_null().to_pylist()
        unit = first[0]["unit"] if first and (key in self.inputs or key == self.target) else None
        if unit is None or not pc.all(pc.equal(pc.count_substring(cells, unit), 1)).as_py():
            return cells, None
        at_an_end = rf"^([-+]?)[{unit}]\pZ*|\pZ*[{unit}]$"
        return pc.replace_substring_regex(cells, at_an_end, r"\1"), unit


def matches(cells: pa.ChunkedArray, pattern: str) -> Array:
    found: Array = pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy()
    return found


def _may_hold_thousands(cells: pa.ChunkedArray) -> bool:
    """Whether the first cells with a point all look like 1.234."""
    pointed = cells.filter(pc.match_substring(cells, "."))[:100]
    return len(pointed) > 0 and bool(matches(pointed, _STYLES[","]).all())


def _without(cells: pa.ChunkedArray, missing: list[str]) -> pa.ChunkedArray:
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(missing))
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells
