"""Targets that are mixed with another record's or a mean's, and the loss against them."""

from typing import NamedTuple

from torch import Tensor

from fedmix_common.tasks import Task


class Targets(NamedTuple):
    """Vectors, with a row for each record."""

    own: Tensor
    total: Tensor  # with the partner's
    partner: Tensor | None = None  # its input: one for each record, or one for the batch
    # Logit adjustment shifts the logits only for the part of `total` that is due to `own`.
    log_prior: Tensor | None = None
    own_part: Tensor | None = None

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits if self.log_prior is None else logits + self.log_prior

    def loss(self, task: Task, logits: Tensor) -> Tensor:
        if self.own_part is None:
            return task.mixed_loss(logits, self.total)
        loss = task.mixed_loss(self.adjusted(logits), self.own_part)
        return loss + task.mixed_loss(logits, self.total - self.own_part)

    def unmixed(self) -> "Targets":
        own_part = None if self.own_part is None else self.own
        return Targets(self.own, self.own, None, self.log_prior, own_part)


def mixed_targets(task: Task, own: Tensor, partner: Tensor, y: Tensor, lam: float) -> Targets:
    """`partner` and `y` are the other inputs and their vectors."""
    return Targets(own, task.nearest(((1 - lam) * own).add(y, alpha=lam)), partner)
