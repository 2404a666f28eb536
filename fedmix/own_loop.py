"""`make_means` and `fedmix_loss`: FedMix in a plain PyTorch loop, with no federation."""

from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fedmix_client.means.averaging import Grouping, GroupSize, average, draw_groups, frequencies
from fedmix_common.data.records import Records, Subset
from fedmix_common.errors import InputError
from fedmix_common.methods.losses import EXPANSIONS
from fedmix_common.methods.targets import mixed_targets
from fedmix_common.models.layers import token_embedding
from fedmix_common.models.mix_point import EmbeddingMixPoint, MixPoint
from fedmix_common.models.outputs import widen
from fedmix_common.seeds import random_for
from fedmix_common.tangent import Lineariser
from fedmix_common.tasks import Classification

Expand = Literal["logits", "loss", "none"]
# Whether each model has kept to the rules of the two fast paths.
_paths: WeakKeyDictionary[nn.Module, tuple[bool, bool]] = WeakKeyDictionary()


class _Checked(Classification):
    """Nobody has checked this model against the data, and other shapes might broadcast."""

    def mixed_loss(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return super().mixed_loss(self._checked(outputs, vectors), vectors)

    def errors(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return super().errors(self._checked(outputs, vectors), vectors)

    def _checked(self, logits: Tensor, vectors: Tensor) -> Tensor:
        if logits.shape != vectors.shape:
            raise InputError(
                f"The model gives logits of shape {tuple(logits.shape)}, so {logits.shape[-1]} "
                f"classes, but the labels have {self.outputs}."
            )
        return logits


def make_means(
    x: Tensor,
    y: Tensor,
    num_classes: int,
    group_size: GroupSize = "all",
    *,
    grouping: Grouping = "random",
    seed: int = 0,
    num_symbols: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean input and the mean one-hot label of each group of records.

    `x` holds the model's inputs and `y` class indices. For tokens, give `num_symbols`: a mean
    input is then each position's token frequencies.
    """
    x, y = torch.as_tensor(x).detach(), torch.as_tensor(y)
    _check_labels(x, y)
    if not 0 <= int(y.min()) <= int(y.max()) < num_classes:
        raise InputError(f"y must hold class indices from 0 to {num_classes - 1}.")
    if group_size != "all" and not (isinstance(group_size, int | np.integer) and group_size > 0):
        raise InputError(f'group_size must be "all" or a positive integer, not {group_size!r}.')
    if grouping not in ("random", "class"):
        raise InputError(f'grouping must be "random" or "class", not {grouping!r}.')
    subset = Subset(Records(x, y.long().cpu()), torch.arange(len(y)))
    groups = draw_groups(subset.records.y, group_size, grouping, random_for(seed, "groups"))
    encode = frequencies(num_symbols) if num_symbols else torch.as_tensor
    mean_x, mean_y = average(subset, groups, Classification(num_classes), encode)
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return mean_x.to(x.device, dtype), mean_y.to(x.device, dtype)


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
        mix_point: MixPoint = EmbeddingMixPoint(model, token_embedding(model, x))
    else:
        mix_point, mean_x = MixPoint(model), mean_x.to(x.dtype)
    dtype = torch.promote_types(x.dtype, widen(mean_y).dtype)
    task = _Checked(mean_y.shape[1])
    targets = mixed_targets(task, task.encode(y).to(dtype), mean_x, mean_y.to(dtype), lam)
    net = Lineariser(mix_point, *_paths.get(model, ()))
    wants_gradient = torch.is_grad_enabled()
    with torch.enable_grad():  # the derivative term needs autograd even to be evaluated
        loss = EXPANSIONS[expand](net, x, mix_point.encode_means(mean_x), targets, lam, task)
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
    _check_labels(x, y)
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


def _check_labels(x: Tensor, y: Tensor) -> None:
    if y.dim() != 1 or y.is_floating_point() or y.shape != x.shape[:1] or not len(y):
        raise InputError(
            "x must hold at least one record, and y one integer class index for each, but x is "
            f"{tuple(x.shape)} and y is {tuple(y.shape)} of {y.dtype}."
        )
