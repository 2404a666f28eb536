"""The sum of records' clipped gradients, from one backward pass over them all.

A record's gradient at a linear layer or a convolution follows from the layer's input and the
gradient at its output (Goodfellow, 2015). Autograd's graph holds the one and gives the other. The
graph also shows every use of a weight, so a use that has no rule here cannot go unnoticed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from fedmix_client.engines.private.clipping import NoRule, clipping_factors

# By the kind of node: where its weight and its bias are among its inputs.
_ROLES = {
    "AddmmBackward0": {2: "matrix", 0: "bias"},
    "MmBackward0": {1: "matrix"},
    "ConvolutionBackward0": {1: "kernel", 2: "bias"},
}
_TINY = 1e-30  # keeps a square that underflows from hiding a large factor beside it


@dataclass(frozen=True)
class _Use:
    node: Any
    role: str
    scale: float  # a constant that the weight was multiplied by


@dataclass(frozen=True)
class _Outer:
    """Each record's gradient is the outer product of its two rows, and is never formed."""

    errors: Tensor
    inputs: Tensor

    def squares(self) -> Tensor:
        return (_squares(self.errors) + _TINY) * (_squares(self.inputs) + _TINY)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmm_((self.errors * factors[:, None]).T, self.inputs)

    def finite(self) -> "_Outer":
        return _Outer(self.errors.nan_to_num(0, 0, 0), self.inputs.nan_to_num(0, 0, 0))


@dataclass(frozen=True)
class _Formed:
    """A row for each record. A kernel's channels come last."""

    gradients: Tensor

    def squares(self) -> Tensor:
        return _squares(self.gradients.flatten(1))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        summed = (factors @ self.gradients.flatten(1)).view(self.gradients.shape[1:])
        total += summed.movedim(-1, 1) if summed.dim() > 2 else summed

    def finite(self) -> "_Formed":
        return _Formed(self.gradients.nan_to_num(0, 0, 0))


def add_in_one_pass(
    sums: Sequence[Tensor], weights: Sequence[Tensor], loss: Tensor, records: int, clip: float
) -> None:
    """`loss` is the mean over `records`, which the model must keep apart."""
    uses = _uses_in(loss)
    nodes = list({use.node: None for each in uses.values() for use in each})
    edges = [GradientEdge(node, 0) for node in nodes]
    inputs = {node: _input_of(node) for node in nodes}  # backward frees them
    found = torch.autograd.grad(loss, edges, torch.full_like(loss, records))
    errors = dict(zip(nodes, found, strict=True))
    if any(len(own) != records for own in found):
        raise NoRule("a layer that does not have one row for each record")
    with torch.no_grad():
        parts = [
            (total, _gradients(weight, uses[weight], inputs, errors))
            for total, weight in zip(sums, weights, strict=True)
            if weight in uses
        ]
        norms = torch.stack([part.squares() for _, part in parts]).sum(0).sqrt()
        factors, is_finite = clipping_factors(norms, clip), bool(norms.isfinite().all())
        for total, part in parts:
            (part if is_finite else part.finite()).add_to(total, factors)


def _uses_in(loss: Tensor) -> dict[Tensor, list[_Use]]:
    uses: dict[Tensor, list[_Use]] = defaultdict(list)
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if _kind(node) == "AccumulateGrad":
            raise NoRule("a weight outside a linear layer or a convolution")
        for place, (source, _) in enumerate(node.next_functions):
            if source is None:
                continue
            if role := _ROLES.get(_kind(node), {}).get(place):
                weight, scale = _weight_behind(source, is_transposed=role == "matrix")
                if role == "bias" and weight.dim() != 1:
                    raise NoRule("a bias that is no vector")
                uses[weight].append(_Use(node, role, scale))
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return uses


def _weight_behind(node: Any, *, is_transposed: bool) -> tuple[Tensor, float]:
    scale = 1.0
    if is_transposed:
        if _kind(node) != "TBackward0":
            raise NoRule("a product that is no linear layer's")
        node = node.next_functions[0][0]
    while _kind(node) != "AccumulateGrad":
        if _kind(node) == "MulBackward0" and node.next_functions[1][0] is None:
            scale *= float(node._saved_other)
        elif _kind(node) != "CloneBackward0":
            raise NoRule("a computed weight")
        node = node.next_functions[0][0]
    return node.variable, scale


def _input_of(node: Any) -> Tensor | None:
    """None if only the layer's bias is trained."""
    name = {"AddmmBackward0": "_saved_mat1", "MmBackward0": "_saved_self"}
    saved: Tensor | None = getattr(node, name.get(_kind(node), "_saved_input"))
    return saved


def _gradients(
    weight: Tensor, uses: list[_Use], inputs: dict[Any, Any], errors: dict[Any, Tensor]
) -> _Outer | _Formed:
    def each() -> Iterator[_Outer | _Formed]:
        for use in uses:
            error = errors[use.node] if use.scale == 1 else errors[use.node] * use.scale
            if use.role == "bias":
                yield _Formed(error.flatten(2).sum(2) if error.dim() > 2 else error)
            elif use.role == "matrix":
                yield _Outer(error, inputs[use.node])
            else:
                yield _Formed(_kernel_gradients(use.node, weight, inputs[use.node], error))

    first, *others = each()
    if not others:
        return first
    formed = [
        own.gradients if isinstance(own, _Formed) else own.errors[..., None] * own.inputs[:, None]
        for own in (first, *others)
    ]
    return _Formed(sum(formed[1:], formed[0]))


def _kernel_gradients(node: Any, weight: Tensor, x: Tensor, errors: Tensor) -> Tensor:
    is_plain = node._saved_groups == 1 and not node._saved_transposed
    if not (is_plain and x.dim() == weight.dim() == 4 and set(node._saved_dilation) == {1}):
        raise NoRule("a convolution that is not a plain one in two dimensions")
    (outputs, channels, height, width), (down, across) = weight.shape, node._saved_padding
    x = functional.pad(x, (across, across, down, down)).permute(0, 2, 3, 1).contiguous()
    windows = x.unfold(1, height, node._saved_stride[0]).unfold(2, width, node._saved_stride[1])
    if channels == 1:  # copied along the image's rows, which are longer than the kernel's
        patches = windows[:, :, :, 0].permute(0, 3, 4, 1, 2).reshape(len(x), height * width, -1).mT
    else:
        patches = windows.movedim(3, -1).reshape(len(x), -1, height * width * channels)
    return (errors.flatten(2) @ patches).view(len(x), outputs, height, width, channels)


def _squares(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square_()


def _kind(node: Any) -> str:
    return type(node).__name__
