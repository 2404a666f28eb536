"""Scores under a budget: a few sums to which each record adds little, so that noise can hide it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmix_common import limits
from fedmix_common.experiment import Experiment
from fedmix_common.tasks.base import Score, Task
from fedmix_common.tasks.regression import Regression, RegressionScore
from fedmix_common.tensors.flat import MalformedError

EVALUATIONS = 3
_EDGES = {"coarse": np.linspace(-4, 4, 9), "fine": np.linspace(-8, 8, 33)}  # of log-odds
_FINE_FROM = 2000  # records times epsilon, over the root of the number of sites
_MOST_DEVIATIONS = 3.0  # of a label, and of its error
# What a record adds to each sum of a regression at most, and so how the noise is shared out.
_WEIGHTS = {"records": 0.5, "loss": 1.0, "distance": 0.5, "labels": 0.5, "squares": 1.0}
_LOSS_WEIGHT = 0.3


def scored_rounds(experiment: Experiment) -> list[int]:
    """Of the rounds that are evaluated, a few that are evenly spread, and the last."""
    rounds, every = experiment.rounds, experiment.evaluate_every
    parts = (rounds * part // EVALUATIONS // every * every for part in range(1, EVALUATIONS))
    return sorted({*parts, rounds} - {0})


@dataclass(frozen=True)
class NoisyScores:
    task: Task
    grid: str  # for two classes, whose sums are a histogram of each one's log-odds

    @classmethod
    def suiting(cls, task: Task, epsilon: float, sites: list[int]) -> "NoisyScores":
        is_large = sum(sites) * epsilon >= _FINE_FROM * math.sqrt(len(sites))
        return cls(task, "fine" if is_large else "coarse")

    @classmethod
    def asked_for(cls, task: Task, request: str) -> "NoisyScores":
        if request not in _EDGES:
            raise MalformedError("under a budget, a score is coarse or fine")
        return cls(task, request)

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.task, Regression):
            return (len(_WEIGHTS),)
        return (2, len(_EDGES[self.grid]) - 1) if self.task.outputs == 2 else (3,)

    @property
    def reach(self) -> float:
        """The most that one record moves the sums, in L2 norm."""
        if isinstance(self.task, Regression):
            return math.hypot(*_WEIGHTS.values())
        return 1.0 if self.task.outputs == 2 else math.hypot(1, _LOSS_WEIGHT)

    def sums(self, outputs: Tensor, y: Tensor) -> np.ndarray:
        outputs = outputs.double().nan_to_num(0.0).clamp(-1e30, 1e30)
        if isinstance(self.task, Regression):
            error, label = (
                (own / _MOST_DEVIATIONS).nan_to_num(0.0).clamp(-1, 1)
                for own in (outputs[:, 0] - y, y)
            )
            each = torch.ones_like(error), error**2, error.abs(), label, label**2
            return np.asarray(np.array([float(own.sum()) for own in each]) * [*_WEIGHTS.values()])
        if self.task.outputs == 2:
            counts, log_odds = np.zeros(self.shape), (outputs[:, 1] - outputs[:, 0]).numpy()
            np.add.at(counts, (y.numpy(), _EDGES[self.grid][1:-1].searchsorted(log_odds)), 1)
            return counts
        right = int((outputs.argmax(1) == y).sum())
        losses = (self.task.losses(outputs, y) / self._most_loss).clamp(0, 1)
        return np.array([right, len(y) - right, _LOSS_WEIGHT * float(losses.sum())])

    def score(self, sums: np.ndarray, noise: float) -> Score | None:
        """The nearest that records could give, or None if the sums show none."""
        if np.abs(sums).sum() > limits.SITE_RECORDS:
            return None
        if isinstance(self.task, Regression):
            score = self._of_numbers(sums)
        elif self.task.outputs == 2:
            score = self._of_two_classes(sums, noise)
        else:
            right, wrong, loss = sums.clip(0)
            parts = {"right": round(right), "wrong": round(wrong)}
            score = AccuracyScore(
                self.task, _tensors(parts | {"loss": loss / _LOSS_WEIGHT * self._most_loss})
            )
        return score if score.records > 0 else None

    def threshold(self, score: Score) -> float | None:
        """For a rare class. It is at a cell's edge, where the histogram says who reaches it."""
        if not (best := score.best_threshold()):
            return None
        edges = _EDGES[self.grid][1:-1]
        nearest = edges[np.abs(edges - math.log(best / (1 - best))).argmin()]
        return 1 / (1 + math.exp(-nearest))

    @property
    def _most_loss(self) -> float:
        return 2 * math.log(self.task.outputs)

    def _of_numbers(self, sums: np.ndarray) -> Score:
        records, errors, distance, labels, squares = sums / [*_WEIGHTS.values()]
        parts = {
            "records": round(records),
            "loss": max(errors, 0) * _MOST_DEVIATIONS**2 / 2,
            "distance": max(distance, 0) * _MOST_DEVIATIONS,
            "labels": labels * _MOST_DEVIATIONS,
            "squares": max(squares, 0) * _MOST_DEVIATIONS**2,
        }
        return RegressionScore(self.task, _tensors(parts))

    def _of_two_classes(self, counts: np.ndarray, noise: float) -> Score:
        """That of made-up records in the middles of the cells."""
        clear, kept = np.flatnonzero((counts >= 2.5 * noise).any(0)), np.zeros(counts.shape)
        if len(clear):
            kept[:, clear[0] : clear[-1] + 1] = counts[:, clear[0] : clear[-1] + 1]
        # Raising each negative count to zero would invent records. So running totals are mended.
        below = kept.cumsum(1)
        highest = np.maximum.accumulate(below, 1)
        lowest = np.minimum.accumulate(below[:, ::-1], 1)[:, ::-1]
        below = ((highest + lowest) / 2).clip(0, below[:, -1:].clip(0)).round().astype(np.int64)
        records, edges = np.diff(below, prepend=0).ravel(), _EDGES[self.grid]
        log_odds = np.tile((edges[1:] + edges[:-1]) / 2, 2).repeat(records)
        outputs = torch.from_numpy(np.stack([0 * log_odds, log_odds], 1)).float()
        return self.task.score(outputs, torch.from_numpy(np.arange(2).repeat(below[:, -1])))


class AccuracyScore(Score):
    """Of more than two classes. Sums for each class would drown in their noise."""

    @property
    def records(self) -> int:
        return int(self.sums["right"] + self.sums["wrong"])

    @property
    def headline(self) -> str:
        return "accuracy"

    @property
    def telling_figure(self) -> str:
        return "accuracy"

    def figures(self) -> dict[str, Any]:
        return {"accuracy": int(self.sums["right"]) / self.records}

    def below_chance(self) -> list[str]:
        return []

    def is_possible(self) -> bool:
        return all(own >= 0 for own in self.sums.values())


def _tensors(parts: dict[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor([own], dtype=torch.float64) for name, own in parts.items()}
