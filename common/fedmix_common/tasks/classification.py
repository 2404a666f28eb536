"""One class for each record."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.tasks.base import Score, Task


@dataclass
class Classification(Task):
    outputs: int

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

    def score(self, outputs: Tensor, y: Tensor) -> Score:
        hits = y[outputs.argmax(1) == y]
        by_class = (tuple(each.bincount(minlength=self.outputs).tolist()) for each in (y, hits))
        return Score(len(y), len(hits), float(self.losses(outputs, y).sum()), *by_class)

    def predict(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        confidence, index = outputs.softmax(1).max(1)
        return index, confidence


def project_to_simplex(rows: Tensor) -> Tensor:
    """The nearest distribution to each row."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    shifts = (rows.sort(1, descending=True).values.cumsum(1) - 1) / counts
    return (rows - shifts.amax(1, keepdim=True)).clamp_min(0)
