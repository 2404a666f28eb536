"""The losses of a mix. `partner` is another record or a mean, as it is at the mix point."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedmix_common.methods.targets import Targets
from fedmix_common.models.outputs import widen
from fedmix_common.tangent import Lineariser
from fedmix_common.tasks import Task

MixedLoss = Callable[[Lineariser, Tensor, Tensor, Targets, float, Task], Tensor]


def mixup(
    net: Lineariser, x: Tensor, partner: Tensor, y: Targets, lam: float, task: Task
) -> Tensor:
    """CE(f((1 - lam) x + lam partner), target)."""
    logits = net.mix_point.logits(x, lambda own: ((1 - lam) * own).add(partner, alpha=lam))
    return y.loss(task, widen(logits))


def expand_logits(
    net: Lineariser, x: Tensor, partner: Tensor, y: Targets, lam: float, task: Task
) -> Tensor:
    """CE(z + lam t, target), where z = f((1 - lam) x) and t is its derivative along partner."""
    return net.loss_after_step(x, 1 - lam, lam * partner, partial(y.loss, task))


def expand_loss(
    net: Lineariser, x: Tensor, partner: Tensor, y: Targets, lam: float, task: Task
) -> Tensor:
    """CE(z, target) + lam (1 - lam) <softmax(z) - y, t>: the paper's formula."""
    line = net.linearise(x, 1 - lam, lam * (1 - lam) / len(x) * partner)
    errors = task.errors(y.adjusted(line.logits), y.own)
    return y.loss(task, line.logits) + line.dot_tangent(errors)


def expand_nothing(
    net: Lineariser, x: Tensor, partner: Tensor, y: Targets, lam: float, task: Task
) -> Tensor:
    """CE(z, target): FedMix without its derivative term."""
    return y.loss(task, widen(net.mix_point.logits(x, lambda own: (1 - lam) * own)))


EXPANSIONS: dict[str, MixedLoss] = {
    "logits": expand_logits,
    "loss": expand_loss,
    "none": expand_nothing,
}
