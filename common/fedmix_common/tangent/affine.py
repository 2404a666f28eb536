"""Rules for `Stepped` alone: an affine function maps value plus tangent as it maps the value."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import Dual, Function, NoRule, Stepped, rule
from fedmix_common.tangent.layers import CONVOLUTIONS, ready
from fedmix_common.tangent.tensors import named


def _part(given: Any, index: int) -> Any:
    if isinstance(given, list | tuple):
        return type(given)(_part(each, index) for each in given)
    return given.settled()[index] if isinstance(given, Dual) else given


@rule(F.pad, torch.cat, torch.concat, torch.stack, kinds=(Stepped,))
@rule(*named("add", "__add__", "__radd__", "sub", "__sub__", "__rsub__"), kinds=(Stepped,))
def _affine(func: Function, *args: Any, **kwargs: Any) -> Stepped:
    values, sums = _part(args, 0), _part(args, 1)  # settled while gradients are on
    with torch.no_grad():
        value = func(*values, **kwargs)
    return Stepped(value, func(*sums, **kwargs))


@rule(in_place=named("add_", "__iadd__"), kinds=(Stepped,))
def _add_in_place(_: Function, *args: Any, **kwargs: Any) -> Stepped:
    if not isinstance(args[0], Stepped):
        raise NoRule("an activation added into a constant")
    return _affine(torch.add, *args, **kwargs)


@rule(*named("mul", "__mul__", "__rmul__", "matmul", "__matmul__"), kinds=(Stepped,))
@rule(*named("div", "__truediv__"), kinds=(Stepped,))
def _scaled(func: Function, x: Any, factor: Any) -> Stepped:
    if isinstance(factor, Dual) and (isinstance(x, Dual) or "div" in func.__name__):
        raise NoRule("a product of activations, or division by one")
    return _affine(func, x, factor)


@rule(F.linear, *CONVOLUTIONS, kinds=(Stepped,))
def _weighted(
    func: Function, x: Stepped, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Stepped:
    if isinstance(weight, Dual) or isinstance(bias, Dual):
        raise NoRule("computed weights")
    return _affine(func, x, ready(weight), bias, *args, **kwargs)


class _Logits(Dual):
    """Right up to a shift of each row, which a cross-entropy ignores. No rule may follow."""

    rules = {}  # noqa: RUF012


@rule(Tensor.dim, kinds=(_Logits,))
def _axes(_: Function, x: _Logits) -> int:
    return x.value.dim()


@rule(F.log_softmax, torch.log_softmax, Tensor.log_softmax, kinds=(Stepped,))
def _last_log_softmax(
    _: Function, x: Stepped, dim: int, dtype: None = None, _stacklevel: int = 3
) -> _Logits:
    if x.value.dim() != 2 or dim not in (1, -1):
        raise NoRule("a log-softmax that is not over the classes")
    return _Logits(*x.settled())
