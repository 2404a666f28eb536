"""Scales and quantiles from noisy histograms, with no bounds known in advance.

The first histogram is of signs and orders of magnitude. Each later one has cells that hold equally
many records by the estimate so far, so it closes in on where the values are.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from fedmix_common.data.moments import Moments, measured
from fedmix_common.data.quantiles import MAX_INPUTS
from fedmix_common.data.schema import DataSchema

_SIZES = 4.0 ** np.arange(-12, 21)
MAGNITUDES = np.concatenate([-_SIZES[::-1], _SIZES])  # the middle cell is that of zero
# In standard deviations of the noise: a count that is surely no accident, and one that may be.
_SURE, _LIKELY, _FAINT = 4.5, 3.0, 2.0
_VALUES_A_BATCH = 2**20


class HistogramRequest(BaseModel):
    """`edges` has a row for each of `input_rows(layout)`, and then one for a numeric label."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    layout: DataSchema
    edges: tuple[tuple[float, ...], ...]

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        lengths = {len(row) for row in self.edges}
        if len(lengths) != 1 or not 2 <= min(lengths) <= len(MAGNITUDES):
            raise ValueError("the histograms have equally many cells, and few")
        if not self.layout.input_shape or self.layout.input_shape[0] > 10**6:
            raise ValueError("the inputs have a shape")
        if len(self.edges) != input_rows(self.layout) + bool(self.layout.target):
            raise ValueError("there is a histogram for each number")
        return self


def input_rows(layout: DataSchema) -> int:
    """One for each numeric column, input or channel. Very many unnamed ones share one."""
    count = len(measured(layout)) - bool(layout.target)
    return count if layout.columns or count <= MAX_INPUTS else 1


def known_bounds(layout: DataSchema) -> list[tuple[float, float] | None]:
    """For each histogram."""
    bounds = [column.bounds for column in layout.columns if column.categories is None]
    bounds = bounds if layout.columns else [layout.bounds] * input_rows(layout)
    return [*bounds, layout.target_bounds] if layout.target else bounds


def refinements(layout: DataSchema) -> int:
    """How many histograms follow that of the magnitudes, or the bounds."""
    return 0 if not known_bounds(layout) else 1 if layout.holds_pixels and not layout.target else 2


def most_histograms(layout: DataSchema) -> int:
    return refinements(layout) + (not all(known_bounds(layout)))


def histogram_of(values: np.ndarray, edges: tuple[float, ...]) -> np.ndarray:
    """Each row is a record's, and adds at most 1 in all. The end cells take what lies beyond."""
    counts, step = np.zeros(len(edges) - 1), max(1, _VALUES_A_BATCH // values.shape[1])
    inner = np.sort(edges[1:-1])
    for start in range(0, len(values), step):
        some = values[start : start + step].ravel()
        cells = inner.searchsorted(some[~np.isnan(some)], "right")
        counts += np.bincount(cells, minlength=len(counts))
    return np.asarray(counts / values.shape[1])


@dataclass(frozen=True)
class Estimate:
    """A distribution: the share of the values that lie below each point, and evenly between."""

    points: np.ndarray
    shares: np.ndarray

    @classmethod
    def between(cls, low: float, high: float) -> "Estimate":
        return cls(np.array([low, high]), np.array([0.0, 1.0]))

    @classmethod
    def of_magnitudes(cls, counts: np.ndarray, noise: float) -> "Estimate | None":
        """None if the noise hides where the values are."""
        is_sure = (counts >= _SURE * noise) | (counts >= max(counts.max(), _LIKELY * noise))
        is_near = np.convolve(is_sure, [1, 1, 1], "same") > 0
        kept = np.where(is_near & (counts >= _FAINT * noise), counts, 0)
        return cls._trimmed(MAGNITUDES, np.append(0, kept.cumsum())) if kept.any() else None

    def edges(self, cells: int) -> np.ndarray:
        edges = np.interp(np.linspace(0, 1, cells + 1), self.shares, self.points)
        # A cell across a gap, as between a flag's 0 and 1, would not say on which side they are.
        for index in np.flatnonzero(np.diff(self.shares) == 0):
            nearest = min(max(round(self.shares[index] * cells), 1), cells - 1)
            edges[nearest] = self.points[index : index + 2].mean()
        return np.sort(edges)

    def refined(self, counts: np.ndarray, noise: float) -> "Estimate":
        """By a histogram on `edges(len(counts))`."""
        if not len(clear := np.flatnonzero(counts >= _LIKELY * noise)):
            return self
        kept = np.zeros(len(counts))
        kept[clear[0] : clear[-1] + 1] = counts[clear[0] : clear[-1] + 1].clip(0)
        points = np.union1d(self.points, edges := self.edges(len(counts)))
        old, at_edges = (np.interp(each, self.points, self.shares) for each in (points, edges))
        return self._trimmed(points, np.interp(old, at_edges, np.append(0, kept.cumsum())))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        values = np.interp(levels, self.shares, self.points)
        return np.where(np.abs(values) <= _SIZES[0], 0.0, values)

    def moments(self, records: int) -> Moments:
        values = self.quantiles((np.arange(1000) + 0.5) / 1000)
        low, high = values[100], values[-101]
        if high > low:  # a thin tail is mostly guesswork
            values = values.clip(low - 3 * (high - low), high + 3 * (high - low))
        return Moments(records, float(values.mean()), float(values.std()))

    @classmethod
    def _trimmed(cls, points: np.ndarray, below: np.ndarray) -> "Estimate":
        shares = (below - below[0]) / (below[-1] - below[0])
        used = slice(np.flatnonzero(shares > 1e-9)[0] - 1, np.argmax(shares > 1 - 1e-9) + 1)
        return cls(points[used], shares[used])


def cells_for(records: int, noise: float) -> int:
    """As many as can each stand out from the noise."""
    return min(48, max(2, math.floor(records / (5 * noise))))
