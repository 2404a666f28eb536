"""How a model ranks one class against the rest, from histograms that clients can add up.

For the other records and for the class's own, each bin holds a count, and the sum and the sum of
squares of the records' places within it. That locates one or two records, or any number of tied
ones, exactly. More are taken to be evenly spread.

There are two such histograms. One covers all log-odds. The other has finer bins and wraps around,
so it can be read only if all the records lie close together, which is when it is needed.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_PLACES = 2**16  # in a bin. They are whole numbers, so that sums are exact and ties stay ties
_HALFWAY = 8.0  # half of the bins are for log-odds nearer to zero than this
_ZOOM = 16  # fine bins in a coarse one
_MOST_POINTS = 256  # that stand for a bin's records


def histograms(log_odds: Floats, is_own: NDArray[np.bool_], bins: int) -> Floats:
    """Of shape (class, coarse or fine, sum, other or own, bin), from a column for each class."""
    classes, position = log_odds.shape[1], _position(log_odds, bins)
    index, place = np.divmod(np.stack([position, position * _ZOOM]).astype(np.int64), _PLACES)
    shape, level = (classes, 2, 2, bins), np.arange(2)[:, None, None]
    cells = np.ravel_multi_index((np.arange(classes), level, is_own, index % bins), shape).ravel()
    weights = None, place.ravel(), place.ravel() ** 2
    sums = [np.bincount(cells, own, math.prod(shape)).reshape(shape) for own in weights]
    return np.stack(sums, axis=2, dtype=np.float64)


def is_possible(histograms: Floats, records: int, own: Floats) -> bool:
    """Of so many records, of which each class has its `own`."""
    counts, places, squares = np.moveaxis(histograms, 2, 0)
    adds_up = (counts.sum(3) == np.stack([records - own, own], 1)[:, None]).all()
    return bool(
        adds_up and (places <= counts * _PLACES).all() and (squares <= places * _PLACES).all()
    )


@dataclass(frozen=True)
class Ranking:
    """The records at each distinct position, from the highest."""

    bins: int
    positions: Floats
    others: Floats
    own: Floats

    @classmethod
    def of(cls, histograms: Floats) -> "Ranking":
        bins, used = histograms.shape[-1], np.flatnonzero(histograms[0, 0].any(0))
        is_narrow = len(used) > 0 and used[-1] - used[0] < bins // _ZOOM
        histogram = histograms[int(is_narrow)]
        cells = np.flatnonzero(histogram[0] > 0)
        counts, places, squares = histogram.reshape(3, -1)[:, cells]
        mean, points = places / counts, np.minimum(counts, _MOST_POINTS).astype(np.int64)
        variance = np.maximum(squares / counts - mean**2, 0)
        gap = np.sqrt(12 * variance / np.maximum(points**2 - 1, 1))
        cell = np.repeat(np.arange(len(cells)), points)
        from_middle = np.arange(len(cell)) - (points.cumsum() - (points + 1) / 2)[cell]
        place = np.rint(mean[cell] + gap[cell] * from_middle).clip(0, _PLACES - 1)
        is_own, index = np.divmod(cells[cell], bins)
        position = index * _PLACES + place
        if is_narrow:
            start = used[0] * _PLACES
            position = start + (position - start * _ZOOM) % (bins * _PLACES) / _ZOOM
        negated, rank = np.unique(-position, return_inverse=True)
        records = np.bincount(2 * rank + is_own, (counts / points)[cell], 2 * len(negated))
        return cls(bins, -negated, *records.astype(np.float64).reshape(-1, 2).T)

    def reversed(self) -> "Ranking":
        """Of two classes, the ranking of the other."""
        positions = self.bins * _PLACES - 1 / _ZOOM - self.positions[::-1]
        return Ranking(self.bins, positions, self.own[::-1], self.others[::-1])

    @property
    def auc(self) -> float:
        above = self.own.cumsum() - self.own / 2
        return float((above * self.others).sum() / (self.own.sum() * self.others.sum()))

    @property
    def average_precision(self) -> float:
        precision = self.own.cumsum() / (self.own + self.others).cumsum()
        return float((precision * self.own).sum() / self.own.sum())

    def reaching(self, probability: float) -> tuple[int, int]:
        """How many of the other records, and of the class's own, have at least that probability."""
        log_odds = np.array(math.log(probability / (1 - probability)))
        reaches = self.positions >= np.rint(_position(log_odds, self.bins))
        return round(self.others[reaches].sum()), round(self.own[reaches].sum())

    def catching_most(self, highest: float) -> float:
        """A probability of at most `highest` that over half of the class's records reach.

        It is at a bin's edge, where `reaching` is exact.
        """
        median = self.positions[np.argmax(self.own.cumsum() > self.own.sum() / 2)]
        limit = _position(np.array(math.log(highest / (1 - highest))), self.bins)
        edge = 2 * max(min(median, float(limit)) // _PLACES, 1) / self.bins - 1
        odds = math.exp(max(_HALFWAY * edge / (1 - abs(edge)), -700))
        return odds / (1 + odds)


def _position(log_odds: Floats, bins: int) -> Floats:
    """Log-odds of any size, on a bounded scale that is finest near zero."""
    finite = np.nan_to_num(log_odds)
    share = (finite / (np.abs(finite) + _HALFWAY) + 1) / 2
    return np.minimum(share * (bins * _PLACES), bins * _PLACES - 1)
