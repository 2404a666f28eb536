"""The losses. `foreign` is another record or a mean, as it is at the cut."""

from collections.abc import Callable
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmix_client.means.averaging import check_labels
from fedmix_common.errors import InputError
from fedmix_common.methods.mix_point import EmbeddingMixPoint, MixPoint
from fedmix_common.methods.targets import Targets, mixed_targets
from fedmix_common.models.layers import token_embedding
from fedmix_common.tangent import Lineariser, widen

Expand = Literal["logits", "loss", "none"]
MixedLoss = Callable[[Lineariser, Tensor, Tensor, Targets, float], Tensor]


def mixup(net: Lineariser, x: Tensor, foreign: Tensor, targets: Targets, lam: float) -> Tensor:
    """CE(f((1 - lam) x + lam foreign), target)."""
    logits = net.cut.logits(x, lambda local: ((1 - lam) * local).add(foreign, alpha=lam))
    return targets.cross_entropy(widen(logits))


def expand_logits(
    net: Lineariser, x: Tensor, foreign: Tensor, targets: Targets, lam: float
) -> Tensor:
    """CE(z + lam t, target), where z = f((1 - lam) x) and t is its derivative along foreign."""
    return net.loss_after_step(x, 1 - lam, lam * foreign, targets.cross_entropy)


def expand_loss(
    net: Lineariser, x: Tensor, foreign: Tensor, targets: Targets, lam: float
) -> Tensor:
    """CE(z, target) + lam (1 - lam) <softmax(z) - y, t>: the paper's formula."""
    line = net.linearise(x, 1 - lam, lam * (1 - lam) / len(x) * foreign)
    errors = targets.adjusted(line.logits).softmax(1) - targets.labels
    return targets.cross_entropy(line.logits) + line.dot_tangent(errors)


def expand_nothing(
    net: Lineariser, x: Tensor, foreign: Tensor, targets: Targets, lam: float
) -> Tensor:
    """CE(z, target): FedMix without its derivative term."""
    return targets.cross_entropy(widen(net.cut.logits(x, lambda local: (1 - lam) * local)))


EXPANSIONS: dict[str, MixedLoss] = {
    "logits": expand_logits,
    "loss": expand_loss,
    "none": expand_nothing,
}

# Whether each model has kept to the rules of the two fast paths.
_paths: WeakKeyDictionary[nn.Module, tuple[bool, bool]] = WeakKeyDictionary()


def fedmix_loss(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    mean_x: Tensor,
    mean_y: Tensor,
    lam: float,
    expand: Expand = "logits",
) -> Tensor:
    """The FedMix loss of a batch. Call `backward` on it as on any other.

    `y` holds class indices. The means have a first dimension of 1 or of the batch; give a model
    with BatchNorm one mean a record. If `x` holds tokens, `mean_x` holds their frequencies.
    """
    _check_arguments(x, y, mean_x, mean_y, lam, expand)
    if _is_text(x, mean_x):
        cut: MixPoint = EmbeddingMixPoint(model, token_embedding(model, x))
    else:
        cut, mean_x = MixPoint(model), mean_x.to(x.dtype)
    dtype = torch.promote_types(x.dtype, widen(mean_y).dtype)
    labels = functional.one_hot(y.long(), mean_y.shape[1]).to(dtype)
    targets = mixed_targets(labels, mean_y.to(dtype), lam)
    net = Lineariser(cut, *_paths.get(model, ()))
    wants_gradient = torch.is_grad_enabled()
    with torch.enable_grad():  # the derivative term needs autograd even to be evaluated
        loss = EXPANSIONS[expand](net, x, cut.encode_means(mean_x), targets, lam)
    _paths[model] = net.carry, net.piecewise
    return loss if wants_gradient else loss.detach()


def _is_text(x: Tensor, mean_x: Tensor) -> bool:
    return not x.is_floating_point() and mean_x.dim() == x.dim() + 1


def _check_arguments(
    x: Tensor, y: Tensor, mean_x: Tensor, mean_y: Tensor, lam: float, expand: str
) -> None:
    if expand not in EXPANSIONS:
        raise InputError(f"expand must be one of {', '.join(EXPANSIONS)}, not {expand!r}.")
    if not 0 <= lam < 1:
        raise InputError(f"lam must be at least 0 and below 1, not {lam}.")
    check_labels(x, y)
    if not x.is_floating_point() and not _is_text(x, mean_x):
        raise InputError(
            f"x is {x.dtype}. Pass float inputs, or tokens with the means that "
            "make_means(..., num_symbols=...) gives."
        )
    if mean_x.shape[1 : -1 if _is_text(x, mean_x) else None] != x.shape[1:] or mean_y.dim() != 2:
        raise InputError(
            f"mean_x must have rows like those of x, {tuple(x.shape)}, and mean_y must be (means, "
            f"classes), but they are {tuple(mean_x.shape)} and {tuple(mean_y.shape)}."
        )
    if len(mean_x) != len(mean_y) or len(mean_x) not in (1, len(x)):
        raise InputError(
            f"Pass 1 mean or one for each of the {len(x)} records, not {len(mean_x)} inputs and "
            f"{len(mean_y)} labels. Draw them from the pool, as in mean_x[[i]], mean_y[[i]]."
        )
    if y.is_cpu and not 0 <= int(y.min()) <= int(y.max()) < mean_y.shape[1]:
        raise InputError(f"y must hold class indices from 0 to {mean_y.shape[1] - 1}.")
