"""The ways to a derivative that the weights can be trained through, and the choice of one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedmix_common.errors import InputError
from fedmix_common.memory import is_out_of_memory
from fedmix_common.models.derivative import warn_of_no_derivative
from fedmix_common.models.layers import is_hooked
from fedmix_common.models.mix_point import MixPoint
from fedmix_common.models.outputs import widen
from fedmix_common.tangent.draws import RngState
from fedmix_common.tangent.dual import Dual, NoRule, Stepped

_log = logging.getLogger("fedmix")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Carried:
    """The fast path: the tangent went through the layers beside the activations."""

    logits: Tensor
    tangent: Tensor

    def dot_tangent(self, weights: Tensor) -> Tensor:
        return (weights * self.tangent).sum()

    def loss_after_step(self, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        return loss_of(self.logits + self.tangent)


@dataclass(frozen=True)
class Differentiated:
    """The general path, which asks no more of a model than double backward.

    Forward mode is no option: backward through it is silently wrong at most normalisations.
    """

    logits: Tensor
    point: Tensor
    direction: Tensor

    def dot_tangent(self, weights: Tensor) -> Tensor:
        pulled = _derivative(self.logits, self.point, weights, create_graph=True)
        return (pulled * self.direction).sum()

    def loss_after_step(self, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        # Training through this tangent would take a third derivative, which BatchNorm lacks.
        # So it is held fixed, and a term that is zero in value supplies its share of the gradient.
        probe = torch.zeros_like(self.logits, requires_grad=True)
        stepped = self.logits + _derivative(self.dot_tangent(probe), probe)
        loss = loss_of(stepped)
        term = self.dot_tangent(torch.autograd.grad(loss, stepped, retain_graph=True)[0])
        return loss + (term - term.detach())


def _derivative(
    output: Tensor, point: Tensor, weights: Tensor | None = None, create_graph: bool = False
) -> Tensor:
    try:
        (found,) = torch.autograd.grad(
            output, point, weights, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            "FedMix differentiates the model twice, and PyTorch cannot do so for this one. Give "
            "any checkpoint use_reentrant=False, or set method.name = naivemix, which needs no "
            f"second derivative. PyTorch says: {error}"
        ) from error
    if found is None:
        warn_of_no_derivative()
        return torch.zeros_like(point, requires_grad=create_graph)
    return found


class _SpeltOutHardsigmoid(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.hardsigmoid:
            return func(*args, **kwargs)
        x = args[0]
        return (x.div_(6) if kwargs.get("inplace") else x / 6).add_(0.5).clamp_(0, 1)


class Lineariser:
    """Takes the fastest path, until the model does something that its rules do not cover."""

    def __init__(self, mix_point: MixPoint, carry: bool = True, piecewise: bool = True) -> None:
        self.mix_point = mix_point
        self.carry = carry
        self.piecewise = piecewise

    def linearise(self, x: Tensor, scale: float, direction: Tensor) -> Carried | Differentiated:
        """The logits when what crosses the mix point is scaled, and their derivative from there."""

        def carried() -> Carried:
            out = self._run(x, lambda local: Dual(scale * local, direction.to(local.dtype)))
            return Carried(widen(out.value), widen(out.tangent))

        if self.carry and (line := self._attempt(carried, x.device)):
            return line
        self.carry = False
        return self._differentiated(x, scale, direction)

    def loss_after_step(
        self, x: Tensor, scale: float, direction: Tensor, loss_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """A cross-entropy of those logits plus that derivative."""

        def start(local: Tensor) -> Stepped:
            value = scale * local
            return Stepped(value.detach(), value + direction.to(local.dtype))

        if self.carry and self.piecewise:
            logits = self._attempt(lambda: self._run(x, start).tangent, x.device)
            if logits is not None:
                return loss_of(widen(logits))
        self.piecewise = False
        return self.linearise(x, scale, direction).loss_after_step(loss_of)

    def _attempt(self, path: Callable[[], _Result], device: torch.device) -> _Result | None:
        if self._is_hooked:
            return None
        before = [(owner, name, now, now.clone()) for owner, name, now in self._buffers()]
        draws = RngState(device)
        try:
            return path()
        except Exception as error:  # if the fault is the model's, it recurs on the general path
            for owner, name, buffer, old in before:  # statistics must move once a step
                setattr(owner, name, buffer.copy_(old))
            draws.rewind()
            if is_out_of_memory(error):
                raise
            _log.debug("FedMix takes a more general path: %r", error)
            return None

    def _run(self, x: Tensor, start: Callable[[Tensor], Dual]) -> Dual:
        out = self.mix_point.logits(x, start)
        if not isinstance(out, Dual):
            raise NoRule("an output that does not depend on the mix point")
        return out

    def _differentiated(self, x: Tensor, scale: float, direction: Tensor) -> Differentiated:
        points: list[Tensor] = []

        @torch.enable_grad()  # the mixed layer may be the last under `no_grad`
        def mark(local: Tensor) -> Tensor:
            points.append((scale * local).requires_grad_())
            return points[-1].clone()  # the next layer may work in place

        with self._twice_differentiable_kernels():
            logits = self.mix_point.logits(x, mark)
        if len(points) != 1:
            raise RuntimeError(f"The mixed layer must run once in a pass, not {len(points)} times.")
        return Differentiated(widen(logits), points[0], direction)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self.mix_point.model.modules())

    @cached_property
    def _is_hooked(self) -> bool:
        """Hooks are owed real tensors, once a step."""
        return is_hooked(self._modules)

    def _buffers(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for owner in self._modules:
            for name, buffer in owner._buffers.items():
                if buffer is not None:
                    yield owner, name, buffer

    @contextmanager
    def _twice_differentiable_kernels(self) -> Iterator[None]:
        """Fused attention, hardsigmoid and cuDNN's RNNs have no double backward."""
        # cudnn.flags() would reset the other cuDNN settings too.
        enabled = torch.backends.cudnn.enabled
        recurs = any(isinstance(each, nn.RNNBase) for each in self._modules)
        torch.backends.cudnn.enabled = enabled and not recurs
        try:
            with sdpa_kernel(SDPBackend.MATH), _SpeltOutHardsigmoid():
                yield
        finally:
            torch.backends.cudnn.enabled = enabled
