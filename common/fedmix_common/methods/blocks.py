"""Many batches end to end, so that they are made ready at once and a step only takes a view."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, repeat, starmap
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Block:
    """`y` is a tensor, or a named tuple of them and None. Each has a row a record, or a batch."""

    x: Tensor
    y: Any
    sizes: list[int]
    full_size: int  # of a batch that the end of an epoch has not cut short
    positions: Tensor  # of the client's own records, among all of them

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]:
        ones = [1] * len(self.sizes)
        return zip(self.x.split(self.sizes), self._split(self.y, self.sizes, ones), strict=False)

    def runs(self, longest: int) -> Iterator["Block"]:
        """Smaller blocks, each of up to `longest` batches of one size."""
        runs = []
        for _, equal in groupby(self.sizes):
            sizes = list(equal)
            runs += [sizes[start : start + longest] for start in range(0, len(sizes), longest)]
        rows, counts = [*map(sum, runs)], [*map(len, runs)]
        parts = zip(runs, self.x.split(rows), self._split(self.y, rows, counts), strict=False)
        return (replace(self, x=x, y=y, sizes=sizes) for sizes, x, y in parts)

    def _split(self, y: Any, rows: list[int], batches: list[int]) -> Iterator[Any]:
        if y is None:
            return repeat(None)
        if isinstance(y, Tensor):
            return iter(y.split_with_sizes(rows if len(y) == len(self.x) else batches))
        parts = [self._split(part, rows, batches) for part in y]
        return starmap(type(y), zip(*parts, strict=False))
