"""A tensor that carries its tangent through whatever a model's `forward` does to it."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Function)
_IN_PLACE: set[Function] = set()


class NoRule(Exception):
    """The model did something to its activations that the tangent pass does not cover."""


class Dual(Tensor):
    """It has no data of its own, so code that gets around the rules fails, and never misleads."""

    rules: ClassVar[dict[Function, Function]] = {}
    _pair: tuple[Tensor, Tensor]  # the tangent has one row while the whole batch shares it
    owes_relu: bool  # a ReLU is put off, in case pooling follows and leaves it less to do
    _writes: list[int]  # counts in-place writes to this tensor and its views, which share the list
    _writes_seen: int

    def __new__(cls, value: Tensor, *_: Any, **__: Any) -> Self:
        return Tensor._make_wrapper_subclass(
            cls, value.shape, dtype=value.dtype, device=value.device
        )

    def __init__(self, value: Tensor, tangent: Tensor, owes_relu: bool = False) -> None:
        self._pair, self.owes_relu = (value, tangent), owes_relu
        self._writes, self._writes_seen = [0], 0

    def unsettled(self) -> tuple[Tensor, Tensor]:
        """The value and the tangent before any ReLU that they are owed."""
        if self._writes[0] != self._writes_seen:
            raise NoRule("a tensor that was changed through a view")
        return self._pair

    def settled(self) -> tuple[Tensor, Tensor]:
        """The value and the tangent, which may still be shared."""
        value, tangent = self.unsettled()
        if self.owes_relu:
            value = value.relu()
            # The mask is constant, so detaching spares the backward pass a tensor of zeros.
            tangent = torch.ops.aten.threshold_backward.default(tangent, value.detach(), 0)
            self._pair, self.owes_relu = (value, tangent), False
        return self._pair

    @property
    def value(self) -> Tensor:
        return self.settled()[0]

    @property
    def tangent(self) -> Tensor:
        value, tangent = self.settled()
        return tangent if tangent.shape == value.shape else tangent.expand_as(value)

    def viewed_as(self, value: Tensor, tangent: Tensor) -> Self:
        view = type(self)(value, tangent)
        view._writes, view._writes_seen = self._writes, self._writes_seen
        return view

    def _overwrite(self, result: "Dual") -> "Dual":
        self._pair, self.owes_relu = result._pair, result.owes_relu
        self._writes_seen = self._writes[0] = self._writes[0] + 1
        return self

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = cls.rules.get(func)
        if handler is None:
            raise NoRule(func)
        # Custom autograd functions and checkpointing give their insides another derivative.
        if not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(
            False
        ):
            raise NoRule("code that manages its own gradients")
        kwargs = dict(kwargs or ())
        in_place = kwargs.pop("inplace", False) or func in _IN_PLACE
        result = handler(func, *args, **kwargs)
        return args[0]._overwrite(result) if in_place else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NoRule(func)


class Stepped(Dual):
    """Its `tangent` holds value plus tangent, and only that sum is differentiated.

    In a piecewise-linear network the value only decides which piece applies. So a loss on the sum
    needs one backward pass, where a value and a tangent need one each.
    """

    rules: ClassVar[dict[Function, Function]] = {}


BOTH = (Dual, Stepped)  # for a rule that is linear, once the value has chosen a piece


def rule(
    *functions: Function,
    in_place: tuple[Function, ...] = (),
    kinds: tuple[type[Dual], ...] = (Dual,),
) -> Callable[[_Rule], _Rule]:
    """Register `rule(function, *args, **kwargs)`. It must leave its arguments as they are."""

    def register(handler: _Rule) -> _Rule:
        for kind in kinds:
            kind.rules.update(dict.fromkeys(functions + in_place, handler))
        _IN_PLACE.update(in_place)
        return handler

    return register
