"""A tensor that carries its tangent through whatever a model's `forward` does to it."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Function)
_RULES: dict[Function, Function] = {}
_IN_PLACE: set[Function] = set()


class NoRule(Exception):
    """The model did something to its activations that the tangent pass does not cover."""


def rule(*functions: Function, in_place: tuple[Function, ...] = ()) -> Callable[[_Rule], _Rule]:
    """Register `rule(function, *args, **kwargs)`. It must leave its arguments as they are."""

    def register(handler: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(functions + in_place, handler))
        _IN_PLACE.update(in_place)
        return handler

    return register


class Dual(Tensor):
    """It has no data of its own, so code that gets around the rules fails, and never misleads."""

    _pair: tuple[Tensor, Tensor]  # the tangent has one row while the whole batch shares it
    # A bias and then a ReLU may be put off, in case pooling follows and leaves them less to do.
    owed_bias: Tensor | None
    owes_relu: bool
    _writes: list[int]  # counts in-place writes to this tensor and its views, which share the list
    _writes_seen: int

    def __new__(cls, value: Tensor, *_: Any, **__: Any) -> Self:
        return Tensor._make_wrapper_subclass(
            cls, value.shape, dtype=value.dtype, device=value.device
        )

    def __init__(
        self,
        value: Tensor,
        tangent: Tensor,
        owed_bias: Tensor | None = None,
        owes_relu: bool = False,
    ) -> None:
        self._pair, self.owed_bias, self.owes_relu = (value, tangent), owed_bias, owes_relu
        self._writes, self._writes_seen = [0], 0

    def unsettled(self) -> tuple[Tensor, Tensor]:
        """The value and the tangent before what they are owed."""
        if self._writes[0] != self._writes_seen:
            raise NoRule("a tensor that was changed through a view")
        return self._pair

    def settled(self) -> tuple[Tensor, Tensor]:
        """The value and the tangent, which may still be shared."""
        value, tangent = self.unsettled()
        if self.owed_bias is not None:
            value = value + self.owed_bias
        if self.owes_relu:
            value = value.relu()
            # The mask is constant, so detaching spares the backward pass a tensor of zeros.
            tangent = torch.ops.aten.threshold_backward.default(tangent, value.detach(), 0)
        self._pair, self.owed_bias, self.owes_relu = (value, tangent), None, False
        return self._pair

    @property
    def value(self) -> Tensor:
        return self.settled()[0]

    @property
    def tangent(self) -> Tensor:
        value, tangent = self.settled()
        return tangent if tangent.shape == value.shape else tangent.expand_as(value)

    def viewed_as(self, value: Tensor, tangent: Tensor) -> "Dual":
        view = Dual(value, tangent)
        view._writes, view._writes_seen = self._writes, self._writes_seen
        return view

    def _overwrite(self, result: "Dual") -> "Dual":
        self._pair, self.owed_bias, self.owes_relu = (
            result._pair,
            result.owed_bias,
            result.owes_relu,
        )
        self._writes_seen = self._writes[0] = self._writes[0] + 1
        return self

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = _RULES.get(func)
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
