"""How a model ranks one class against the rest, from histograms that clients can add up.

A histogram has the shape (3, 2, bins). For the other records and for the class's own, each bin
holds a count, and the sum and the sum of squares of the records' places within it. That locates
one or two records, or any number of tied ones, exactly. More are taken to be evenly spread.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_PLACES = 2**16  # in a bin. They are whole numbers, so that sums are exact and ties stay ties
_HALFWAY = 8.0  # half of the bins are for log-odds nearer to zero than this
_MOST_POINTS = 256  # that stand for a bin's records


def histograms(log_odds: Floats, is_own: NDArray[np.bool_], bins: int) -> Floats:
    """One for each column of the arguments, which have a row for each record."""
    classes = log_odds.shape[1]
    index, place = np.divmod(_position(log_odds, bins).astype(np.int64), _PLACES)
    cells, place = ((2 * np.arange(classes) + is_own) * bins + index).ravel(), place.ravel()
    sums = [np.bincount(cells, own, classes * 2 * bins) for own in (None, place, place**2)]
    return np.stack([own.reshape(classes, 2, bins) for own in sums], axis=1, dtype=np.float64)


def is_possible(histograms: Floats) -> bool:
    counts, places, squares = histograms.swapaxes(0, 1)
    return bool((places <= counts * _PLACES).all() and (squares <= places * _PLACES).all())


@dataclass(frozen=True)
class Ranking:
    """The records at each distinct position, from the highest."""

    bins: int
    positions: Floats
    others: Floats
    own: Floats

    @classmethod
    def of(cls, histogram: Floats) -> "Ranking":
        bins = histogram.shape[2]
        cells = np.flatnonzero(histogram[0])
        counts, places, squares = histogram.reshape(3, -1)[:, cells]
        mean, points = places / counts, np.minimum(counts, _MOST_POINTS).astype(np.int64)
        variance = np.maximum(squares / counts - mean**2, 0)
        gap = np.sqrt(12 * variance / np.maximum(points**2 - 1, 1))
        cell = np.repeat(np.arange(len(cells)), points)
        from_middle = np.arange(len(cell)) - (points.cumsum() - (points + 1) / 2)[cell]
        place = np.rint(mean[cell] + gap[cell] * from_middle).clip(0, _PLACES - 1)
        is_own, index = np.divmod(cells[cell], bins)
        negated, rank = np.unique(-(index * _PLACES + place), return_inverse=True)
        records = np.bincount(2 * rank + is_own, (counts / points)[cell], 2 * len(negated))
        return cls(bins, -negated, *records.astype(np.float64).reshape(-1, 2).T)

    def reversed(self) -> "Ranking":
        """Of two classes, the ranking of the other."""
        positions = self.bins * _PLACES - 1 - self.positions[::-1]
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
