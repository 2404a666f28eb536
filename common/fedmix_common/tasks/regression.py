"""One number for each record. Targets and outputs are standardised; figures are not."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedmix_common.tasks.base import Score, Task


@dataclass
class Regression(Task):
    mean: float = 0.0
    std: float = 1.0
    outputs = 1

    def encode(self, y: Tensor) -> Tensor:
        return y[:, None].float()

    def counts(self, y: Tensor) -> Tensor:
        return torch.full((1,), float(len(y)), device=y.device)

    def nearest(self, vectors: Tensor) -> Tensor:
        return vectors

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs[:, 0] - y).square() / 2

    def mixed_loss(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return (outputs - vectors).square().mean() / 2

    def errors(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return outputs - vectors

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.std + self.mean

    def score(self, outputs: Tensor, y: Tensor) -> "RegressionScore":
        y = y.double()
        each = {
            "records": torch.ones_like(y),
            "loss": self.losses(outputs, y),
            "distance": (outputs[:, 0] - y).abs(),
            "labels": y,
            "squares": y.square(),
        }
        return RegressionScore(self, {name: own.sum().reshape(1) for name, own in each.items()})


class RegressionScore(Score):
    task: Regression

    @property
    def records(self) -> int:
        return int(self.sums["records"])

    @property
    def headline(self) -> str:
        return "r2"

    @property
    def rmse(self) -> float:
        return math.sqrt(2 * self.loss) * self.task.std

    @property
    def mae(self) -> float:
        return self._mean("distance") * self.task.std

    @property
    def r2(self) -> float | None:
        return 1 - 2 * self.loss / self._variance if self._variance else None

    @property
    def guessing_rmse(self) -> float:
        """Of always answering these records' mean."""
        return math.sqrt(self._variance) * self.task.std

    def figures(self) -> dict[str, Any]:
        return self._named("r2", "rmse", "mae", "guessing_rmse")

    def below_chance(self) -> list[str]:
        """A site of like labels has a low R squared with any model, so that cannot be the test."""
        return ["rmse"] if 2 * self.loss > max(self._mean("squares"), 1.0) else []

    @property
    def telling_figure(self) -> str:
        return "rmse"

    def is_possible(self) -> bool:
        is_whole = float(self.sums["records"]) == self.records
        return is_whole and all(self.sums[name] >= 0 for name in ("loss", "distance", "squares"))

    @property
    def _variance(self) -> float:
        variance = self._mean("squares") - self._mean("labels") ** 2
        return variance if variance > 1e-12 * self._mean("squares") else 0.0  # else only rounding

    def _mean(self, name: str) -> float:
        return float(self.sums[name]) / self.records
