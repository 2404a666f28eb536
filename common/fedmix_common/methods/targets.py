"""Mixed labels, and the cross-entropy against them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedmix_common.errors import InputError


class Targets(NamedTuple):
    """Each row of `total` is a distribution. `local` is the part due to the record's own label."""

    labels: Tensor  # one-hot
    total: Tensor
    local: Tensor
    log_prior: Tensor | None = None  # added to the logits of the local part

    def take(self, rows: slice) -> "Targets":
        return Targets(self.labels[rows], self.total[rows], self.local[rows], self.log_prior)

    def adjusted(self, logits: Tensor) -> Tensor:
        if logits.shape != self.total.shape:  # or they might broadcast
            raise InputError(
                f"The model gives logits of shape {tuple(logits.shape)}, so {logits.shape[-1]} "
                f"classes, but the labels have {self.total.shape[1]}."
            )
        return logits if self.log_prior is None else logits + self.log_prior

    def cross_entropy(self, logits: Tensor) -> Tensor:
        adjusted = self.adjusted(logits)
        if self.log_prior is None:
            weighted = logits.log_softmax(1) * self.total
        else:
            weighted = adjusted.log_softmax(1) * self.local
            weighted = weighted.addcmul(logits.log_softmax(1), self.total - self.local)
        return weighted.sum() / -len(logits)


def plain_targets(labels: Tensor, log_prior: Tensor | None = None) -> Targets:
    return Targets(labels, labels, labels, log_prior)


def mixed_targets(
    labels: Tensor, foreign: Tensor, lam: float, log_prior: Tensor | None = None
) -> Targets:
    local = (1 - lam) * labels
    total = local.add(foreign, alpha=lam)
    # Noise can make a label negative, and cross-entropy then has no lower bound.
    stray = (total.amin(1, keepdim=True) < 0) | ((total.sum(1, keepdim=True) - 1).abs() > 1e-5)
    if not total.is_cpu or stray.any():  # asking a GPU would stall it
        total = torch.where(stray, project_to_simplex(total), total)
        local = local.minimum(total)
    return Targets(labels, total, local, log_prior)


def project_to_simplex(rows: Tensor) -> Tensor:
    """The nearest distribution to each row."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    shifts = (rows.sort(1, descending=True).values.cumsum(1) - 1) / counts
    return (rows - shifts.amax(1, keepdim=True)).clamp_min(0)
