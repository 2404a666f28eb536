"""The sum of records' clipped gradients, for any model.

The model sees one record at a time, so whatever it does, no record can change another's part.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedmix_common.memory import is_out_of_memory

# The mean loss of some records.
BatchLoss = Callable[[Tensor, Any], Tensor]
_VALUES_AT_ONCE = 2**23  # of records' gradients
_MOST_AT_ONCE = 64  # records


class NoRule(Exception):
    """The model does something that this way does not cover."""


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss_of: BatchLoss) -> None:
        super().__init__()
        self.model, self.forward = model, loss_of


def add_vectorised(
    sums: Sequence[Tensor], model: nn.Module, loss_of: BatchLoss, x: Tensor, y: Tensor, clip: float
) -> None:
    """As `add_one_by_one`, with the loop left to `vmap`."""
    whole = _WithLoss(model, loss_of)
    weights = {name: own.detach() for name, own in whole.named_parameters() if own.requires_grad}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Any:
        return torch.func.functional_call(whole, weights, (x[None], y[None]))

    gradients_of = torch.func.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    size = min(_MOST_AT_ONCE, 1 + _VALUES_AT_ONCE // sum(map(torch.numel, sums)))
    added = [torch.zeros_like(total) for total in sums]
    for part in zip(x.split(size), y.split(size), strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):  # of operations that it has to loop over
                found = gradients_of(weights, *part).values()
        except Exception as error:  # if the fault is the model's, it recurs in the plain loop
            if is_out_of_memory(error):
                raise
            raise NoRule(error) from error
        rows = [own.reshape(len(own), -1) for own in found]
        norms = torch.stack([own.norm(dim=1) for own in rows]).norm(dim=0)
        if not norms.isfinite().all():
            rows = [own.nan_to_num(0, 0, 0) for own in rows]
        factors = clipping_factors(norms, clip)
        for total, own in zip(added, rows, strict=True):
            total += (factors @ own).view(total.shape)
    torch._foreach_add_(list(sums), added)


def add_one_by_one(
    sums: Sequence[Tensor],
    weights: Sequence[Tensor],
    loss_of: BatchLoss,
    x: Tensor,
    y: Any,
    clip: float,
) -> None:
    for index in range(len(x)):
        loss = loss_of(*rows_of(x, y, slice(index, index + 1)))
        if not loss.requires_grad:
            continue
        found = torch.autograd.grad(loss, weights, materialize_grads=True)
        gradients = [own.to_dense() if own.is_sparse else own for own in found]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        if factor := float(clipping_factors(norm, clip)):
            torch._foreach_add_(list(sums), gradients, alpha=factor)


def clipping_factors(norms: Tensor, clip: float) -> Tensor:
    """0 for a gradient that is not finite: an error would tell of that record."""
    return (clip / norms).clamp_max(1).nan_to_num(0)


def rows_of(x: Tensor, y: Any, rows: slice) -> tuple[Tensor, Any]:
    """`y` is a tensor or a named tuple of them, with a row for each record or one for all."""

    def part(own: Tensor | None) -> Tensor | None:
        return own[rows] if own is not None and len(own) == len(x) else own

    return x[rows], part(y) if isinstance(y, Tensor) else type(y)(*map(part, y))
