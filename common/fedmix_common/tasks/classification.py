"""One class for each record."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.tasks.base import Task
from fedmix_common.tasks.class_score import ClassScore, class_sums


@dataclass
class Classification(Task):
    outputs: int
    classes: tuple[str, ...] = ()
    # Of two classes, `positive` is predicted from a probability of `threshold` up.
    positive: str | None = None
    threshold: float | None = None
    counted = ("classes", "confusion", "ranks")

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes or tuple(map(str, range(self.outputs)))

    def encode(self, y: Tensor) -> Tensor:
        return (y[:, None] == torch.arange(self.outputs, device=y.device)).float()

    def counts(self, y: Tensor) -> Tensor:
        return y.bincount(minlength=self.outputs).float()

    def nearest(self, vectors: Tensor) -> Tensor:
        """Noise can make a label negative, and cross-entropy then has no lower bound."""
        is_negative = vectors.amin(1, keepdim=True) < 0
        stray = is_negative | ((vectors.sum(1, keepdim=True) - 1).abs() > 1e-5)
        if vectors.is_cpu and not stray.any():  # asking a GPU would stall it
            return vectors
        return torch.where(stray, project_to_simplex(vectors), vectors)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, y, reduction="none")

    def mixed_loss(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return (outputs.log_softmax(1) * vectors).sum() / -len(outputs)

    def errors(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return outputs.softmax(1) - vectors

    def predict(self, outputs: Tensor) -> Tensor:
        if self.threshold is None:
            return outputs.argmax(1)
        index = self.names.index(self.positive) if self.positive else 1
        is_positive = outputs.double().softmax(1)[:, index] >= self.threshold
        return torch.where(is_positive, index, 1 - index)

    def score(self, outputs: Tensor, y: Tensor) -> ClassScore:
        loss = self.losses(outputs, y).sum().double().reshape(1)
        return ClassScore(self, {"loss": loss} | class_sums(outputs, y, self.predict(outputs)))


def project_to_simplex(rows: Tensor) -> Tensor:
    """The nearest distribution to each row."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    shifts = (rows.sort(1, descending=True).values.cumsum(1) - 1) / counts
    return (rows - shifts.amax(1, keepdim=True)).clamp_min(0)
