"""A classifier's figures, from sums."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmix_common.figures import auc_error
from fedmix_common.tasks import ranking
from fedmix_common.tasks.base import Score, Sums
from fedmix_common.tasks.ranking import Floats, Ranking

if TYPE_CHECKING:
    from fedmix_common.tasks.classification import Classification

MOST_RANKED_CLASSES = 20  # past it, the sums for AUC and the confusion matrix would be large

_RARE = 0.1
_BINS_OF_TWO, _BINS_OF_MORE = 1024, 256
_BANDS = 10  # of probability, for calibration
_NEGATIVE_WORDS = {"0", "false", "no", "non", "not", "none", "neg", "negative", "absent"}
_NEGATIVE_WORDS |= {"healthy", "normal", "benign", "control", "good", "ok"}


def class_sums(outputs: Tensor, y: Tensor, predicted: Tensor) -> Sums:
    """In NumPy: PyTorch would wait for its threads, which the next round's training holds up."""
    classes, labels, guesses = outputs.shape[1], y.numpy(), predicted.numpy()
    logits, is_right = outputs.detach().numpy(), guesses == labels
    by_class = [np.bincount(own, minlength=classes) for own in (labels, labels[is_right])]
    sums: dict[str, NDArray[Any]] = {"classes": np.stack(by_class)}
    with np.errstate(all="ignore"):  # a model that has diverged is noticed by its loss
        if classes == 2:
            risk = 1 / (1 + np.exp(logits[:, 0].astype(np.float64) - logits[:, 1]))
            sums["calibration"] = _calibration(risk, labels == 1)
        else:
            confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
            sums["calibration"] = _calibration(confidence, is_right)
        if 2 <= classes <= MOST_RANKED_CLASSES:
            sums["confusion"] = np.bincount(labels * classes + guesses, minlength=classes**2)
            first, bins = (1, _BINS_OF_TWO) if classes == 2 else (0, _BINS_OF_MORE)
            is_own = labels[:, None] == np.arange(first, classes)
            sums["ranks"] = ranking.histograms(_log_odds(logits)[:, first:], is_own, bins)
    return {name: torch.from_numpy(np.asarray(own, np.float64)) for name, own in sums.items()}


def _calibration(probability: Floats, came_true: NDArray[np.bool_]) -> NDArray[Any]:
    """For each band of probability: its records, their probabilities, and how many came true."""
    band = (np.nan_to_num(probability) * _BANDS).astype(np.int64).clip(max=_BANDS - 1)
    return np.stack([np.bincount(band, own, _BANDS) for own in (None, probability, came_true)])


def _log_odds(logits: Floats) -> Floats:
    """Of each class against the rest. The likeliest's own probability may round to 1."""
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    is_top = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    rest = np.where(is_top, -np.inf, shifted)
    second = rest.max(1, keepdims=True)
    log_rest = second + np.log(np.exp(rest - second).sum(1, keepdims=True))
    others = np.log1p(np.exp(log_rest) - np.exp(rest))
    log_odds: Floats = np.where(is_top, -log_rest, shifted - others)
    return log_odds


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

    def below_chance(self) -> list[str]:
        figures = ["accuracy"] if self.accuracy < 1 / self.task.outputs else []
        auc = self.auc if self.task.outputs == 2 else None
        if auc is not None and auc < 0.5 - 2 * auc_error(*self.records_by_class):
            figures.append("auc")
        return figures

    @property
    def telling_figure(self) -> str:
        """Where a class is rare, a good model may well be wrong about most of a site's records."""
        return "auc" if self._is_rare or self.threshold is not None else "accuracy"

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
            checks += [(confusion.sum(1) == records).all(), (confusion.diagonal() == correct).all()]
            return all(checks) and ranking.is_possible(ranks, self.records, records[-len(ranks) :])
        return all(checks)

    def best_threshold(self) -> float | None:
        """The mean risk: a calibrated model's base rate, which gives its best balanced accuracy.

        With so few of the class, their count or the best point of their curve would be noisy.
        """
        if not (self._is_rare and self._rankings) or self.mean_risk is None:
            return None
        return self._rankings[0].catching_most(min(0.5, max(1e-12, self.mean_risk)))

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
        """Of two classes: the one that the task names, or the rare one, or else by their names."""
        if self.task.outputs != 2:
            return None
        if self.task.positive:
            return self.task.names.index(self.task.positive)
        return self._rarer if self._is_rare else positive_by_name(self.task.names)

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


def positive_by_name(names: Sequence[str]) -> int:
    """Of two classes, the second, unless only its name begins with a word such as "no"."""
    first, second = (re.split(r"[\s_-]", name.lower())[0] in _NEGATIVE_WORDS for name in names)
    return int(first or not second)
