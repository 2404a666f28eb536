"""A score's figures as they are stored and shown. Nothing here imports torch."""

import math
from typing import Literal, get_args

from pydantic import BaseModel

Metric = Literal[
    "accuracy",
    "balanced_accuracy",
    "auc",
    "average_precision",
    "sensitivity",
    "specificity",
    "precision",
    "calibration_error",
    "r2",
    "rmse",
    "mae",
]
METRICS: tuple[Metric, ...] = get_args(Metric)
LOWER_IS_BETTER = ("calibration_error", "rmse", "mae")
SHARES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision")
IN_LABEL_UNITS = ("rmse", "mae")
_LABELS = {"auc": "AUC", "r2": "R squared", "rmse": "RMSE", "mae": "MAE"}


class Figures(BaseModel):
    """Each is None where it does not apply. docs/scores.md defines them."""

    headline: Metric = "accuracy"  # the one to judge the model by
    test_records: int | None = None
    accuracy: float | None = None
    guessing: float | None = None  # the accuracy of always answering the commonest class
    balanced_accuracy: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    positive: str | None = None  # of two classes
    threshold: float | None = None  # the probability from which `positive` is predicted
    sensitivity: float | None = None
    specificity: float | None = None
    precision: float | None = None
    calibration_error: float | None = None
    mean_risk: float | None = None
    true_rate: float | None = None
    r2: float | None = None
    rmse: float | None = None
    mae: float | None = None
    guessing_rmse: float | None = None
    confusion: list[list[int]] | None = None  # these two only where there are few classes
    reliability: list[tuple[int, float, float]] | None = None
    classes: int | None = None
    missing: int = 0  # how many classes have no record in the score
    missing_classes: list[str] = []  # the first few of them

    @property
    def is_scored(self) -> bool:
        return self.accuracy is not None or self.rmse is not None

    def value(self, metric: Metric) -> float | None:
        value: float | None = getattr(self, metric)
        return value

    def values(self) -> dict[str, float]:
        return {name: value for name in METRICS if (value := self.value(name)) is not None}

    def chance(self, metric: Metric) -> tuple[float, float] | None:
        """What guessing scores on as many records, and the standard error of that."""
        if not (records := self.test_records):
            return None
        if metric == "accuracy" and self.guessing is not None:
            return self.guessing, math.sqrt(self.guessing * (1 - self.guessing) / records)
        if metric == "auc" and self.auc is not None and self.true_rate:
            return 0.5, auc_error(records * self.true_rate, records * (1 - self.true_rate))
        return (0.0, 2 / records) if metric == "r2" else None

    def beats_guessing(self, metric: Metric) -> bool | None:
        value, chance = self.value(metric), self.chance(metric)
        return None if value is None or not chance else value > chance[0] + 2 * chance[1]


def auc_error(positives: float, negatives: float) -> float:
    """The standard error of a random ranking's AUC."""
    return math.sqrt((positives + negatives + 1) / (12 * positives * negatives))


def label_of(metric: str) -> str:
    return _LABELS.get(metric, metric.replace("_", " "))


def shown(metric: str, value: float) -> str:
    if metric in SHARES:
        return f"{value:.1%}"
    if metric in IN_LABEL_UNITS:
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return f"{value:.3f}"
