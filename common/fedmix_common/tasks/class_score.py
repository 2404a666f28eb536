"""A classifier's figures, from sums."""

import math
import re
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from fedmix_common.figures import auc_error
from fedmix_common.tasks import ranking
from fedmix_common.tasks.base import Score, Sums
from fedmix_common.tasks.ranking import Ranking

if TYPE_CHECKING:
    from fedmix_common.tasks.classification import Classification

MOST_RANKED_CLASSES = 20  # past it, the sums for AUC and the confusion matrix would be large

_RARE = 0.1
_BINS_OF_TWO, _BINS_OF_MORE = 1536, 256
_CALIBRATION_BINS = 10
_NEGATIVE_WORDS = {"0", "false", "no", "non", "not", "none", "neg", "negative", "absent"}
_NEGATIVE_WORDS |= {"healthy", "normal", "benign", "control", "good", "ok"}


def class_sums(outputs: Tensor, y: Tensor, predicted: Tensor) -> Sums:
    classes, is_right = outputs.shape[1], predicted == y
    by_class = [own.bincount(minlength=classes) for own in (y, y[is_right])]
    sums = {"classes": torch.stack(by_class)}
    if classes == 2:
        sums["calibration"] = _calibration(outputs.double().softmax(1)[:, 1], y == 1)
    else:
        sums["calibration"] = _calibration(outputs.softmax(1).amax(1).double(), is_right)
    if 2 <= classes <= MOST_RANKED_CLASSES:
        sums["confusion"] = (y * classes + predicted).bincount(minlength=classes**2)
        first, bins = (1, _BINS_OF_TWO) if classes == 2 else (0, _BINS_OF_MORE)
        is_own = y.numpy()[:, None] == np.arange(first, classes)
        log_odds = _log_odds(outputs.detach().double())[:, first:].numpy()
        sums["ranks"] = torch.from_numpy(ranking.histograms(log_odds, is_own, bins))
    return {name: own.detach().double() for name, own in sums.items()}


def _calibration(probability: Tensor, came_true: Tensor) -> Tensor:
    """For each band of probability: its records, their probabilities, and how many came true."""
    band = (probability.nan_to_num() * _CALIBRATION_BINS).long().clamp_max(_CALIBRATION_BINS - 1)
    each = torch.stack([torch.ones_like(probability), probability, came_true.double()])
    return each.new_zeros(3, _CALIBRATION_BINS).index_add(1, band, each)


def _log_odds(outputs: Tensor) -> Tensor:
    """Of each class against the rest. The likeliest's probability may have rounded to 1."""
    logs, (highest, top) = outputs.log_softmax(1), outputs.max(1, keepdim=True)
    rest = outputs.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
    return (logs - (-logs.exp()).log1p()).scatter(1, top, highest - rest)


class ClassScore(Score):
    task: "Classification"

    @cached_property
    def records_by_class(self) -> tuple[int, ...]:
        return tuple(map(int, self.sums["classes"][0].tolist()))

    @cached_property
    def correct_by_class(self) -> tuple[int, ...]:
        return tuple(map(int, self.sums["classes"][1].tolist()))

    @property
    def records(self) -> int:
        return sum(self.records_by_class)

    @property
    def correct(self) -> int:
        return sum(self.correct_by_class)

    @property
    def headline(self) -> str:
        is_for_rare = self._is_rare or self.threshold is not None
        return "auc" if is_for_rare and self.auc is not None else "accuracy"

    @property
    def accuracy(self) -> float:
        return self.correct / self.records

    @property
    def guessing(self) -> float:
        """The accuracy of always answering the commonest class."""
        return max(self.records_by_class) / self.records

    @property
    def balanced_accuracy(self) -> float:
        pairs = zip(self.correct_by_class, self.records_by_class, strict=True)
        return fmean(correct / records for correct, records in pairs if records)

    @property
    def auc(self) -> float | None:
        return fmean(own.auc for own in self._rankings) if self._rankings else None

    @property
    def average_precision(self) -> float | None:
        return fmean(own.average_precision for own in self._rankings) if self._rankings else None

    @property
    def positive(self) -> str | None:
        return None if self._positive is None else self.task.names[self._positive]

    @property
    def threshold(self) -> float | None:
        return self.task.threshold

    @property
    def sensitivity(self) -> float | None:
        return None if self._positive is None else self._recall(self._positive)

    @property
    def specificity(self) -> float | None:
        return None if self._positive is None else self._recall(1 - self._positive)

    @property
    def precision(self) -> float | None:
        if self._positive is None:
            return None
        predicted = int(self.sums["confusion"][self._positive :: 2].sum())
        return self.correct_by_class[self._positive] / predicted if predicted else None

    @property
    def true_rate(self) -> float | None:
        index = self._positive
        return None if index is None else self.records_by_class[index] / self.records

    @property
    def mean_risk(self) -> float | None:
        """The mean probability given to the positive class."""
        return None if self._positive is None else sum(self._bands[1]) / self.records

    @property
    def calibration_error(self) -> float:
        _, expected, found = self._bands
        return math.fsum(abs(a - b) for a, b in zip(expected, found, strict=True)) / self.records

    @property
    def reliability(self) -> list[tuple[int, float, float]]:
        """Each band's records, their mean probability, and the share that came true."""
        return [(int(n), a / n, b / n) for n, a, b in zip(*self._bands, strict=True) if n]

    @property
    def confusion(self) -> list[list[int]] | None:
        """A row for each true class, and a column for each predicted one."""
        cells = self.sums.get("confusion")
        return None if cells is None else cells.long().view(self.task.outputs, -1).tolist()

    @property
    def missing_classes(self) -> list[str]:
        pairs = zip(self.task.names, self.records_by_class, strict=True)
        return [name for name, records in pairs if not records]

    def figures(self) -> dict[str, Any]:
        return self._named(
            *("accuracy", "guessing", "balanced_accuracy", "auc", "average_precision"),
            *("positive", "threshold", "sensitivity", "specificity", "precision"),
            *("calibration_error", "mean_risk", "true_rate", "missing_classes"),
        )

    def tables(self) -> dict[str, Any]:
        return self._named("records_by_class", "correct_by_class", "confusion", "reliability")

    def is_below_chance(self, total: Self) -> bool:
        """Where a class is rare, a good model may well be wrong about most of a site's records."""
        if not total._is_rare and total.threshold is None:
            return self.accuracy < 1 / self.task.outputs
        return self.auc is not None and self.auc < 0.5 - 2 * auc_error(*self.records_by_class)

    def is_possible(self) -> bool:
        sums = {name: own.numpy() for name, own in self.sums.items()}
        counts = [own for name, own in sums.items() if name not in ("loss", "calibration")]
        (records, correct), bands = sums["classes"], sums["calibration"]
        checks = [(own >= 0).all() for own in sums.values()]
        checks += [(own == own.round()).all() for own in counts]
        checks += [(correct <= records).all(), (bands <= bands[0]).all()]
        checks += [bands[0].sum() == self.records]
        if "ranks" in sums:
            confusion, ranks = sums["confusion"].reshape(len(records), -1), sums["ranks"]
            own = records[-len(ranks) :]
            checks += [(confusion.sum(1) == records).all(), (confusion.diagonal() == correct).all()]
            checks += [([self.records - own, own] == ranks[:, 0].sum(2).T).all()]
            checks += [ranking.is_possible(ranks)]
        return all(checks)

    def best_threshold(self) -> float | None:
        """The class's own rate, which gives a calibrated model its best balanced accuracy.

        The best point of these records' own curve would be noise, with so few of the class.
        """
        if not (self._is_rare and self._rankings and self.true_rate):
            return None
        return self._rankings[0].catching_most(self.true_rate)

    def at(self, threshold: float | None, positive: str | None = None) -> Self:
        if threshold is None or self.task.outputs != 2:
            return self
        index = self.task.names.index(positive) if positive else self._rarer
        wrong, caught = self._ranking_of(index).reaching(threshold)
        others, own = self.records_by_class[1 - index], self.records_by_class[index]
        confusion = torch.tensor([others - wrong, wrong, own - caught, caught]).double()
        confusion = confusion if index else confusion.flip(0)
        classes = torch.stack([self.sums["classes"][0], confusion[::3]])
        task = replace(self.task, positive=self.task.names[index], threshold=threshold)
        return replace(
            self, task=task, sums=self.sums | {"confusion": confusion, "classes": classes}
        )

    @property
    def _is_rare(self) -> bool:
        return self.task.outputs == 2 and min(self.records_by_class) < _RARE * self.records

    @property
    def _rarer(self) -> int:
        return int(self.records_by_class[1] <= self.records_by_class[0])

    @cached_property
    def _positive(self) -> int | None:
        """Of two classes: the rare one, or else the second, unless only its name is a negative."""
        if self.task.outputs != 2:
            return None
        if self.task.positive:
            return self.task.names.index(self.task.positive)
        if self._is_rare:
            return self._rarer
        first, second = map(_is_negative, self.task.names)
        return int(first or not second)

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """Of the positive class, or of each class that has records."""
        present = [index for index, records in enumerate(self.records_by_class) if records]
        if "ranks" not in self.sums or len(present) < 2:
            return []
        indices = present if self._positive is None else [self._positive]
        return [self._ranking_of(index) for index in indices]

    def _ranking_of(self, index: int) -> Ranking:
        ranks = self.sums["ranks"].numpy()
        if self.task.outputs > 2:
            return Ranking.of(ranks[index])
        return Ranking.of(ranks[0]) if index else Ranking.of(ranks[0]).reversed()

    @cached_property
    def _bands(self) -> list[list[float]]:
        bands = self.sums["calibration"]
        if self._positive == 0:
            bands = torch.cat([bands[:1], bands[0] - bands[1:]]).flip(1)
        return bands.tolist()

    def _recall(self, index: int) -> float | None:
        records = self.records_by_class[index]
        return self.correct_by_class[index] / records if records else None


def _is_negative(name: str) -> bool:
    return re.split(r"[\s_-]", name.lower())[0] in _NEGATIVE_WORDS
