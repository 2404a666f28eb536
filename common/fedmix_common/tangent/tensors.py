"""How a tangent crosses arithmetic, reshaping and questions about a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import BOTH, Dual, Function, NoRule, rule


def named(*names: str) -> tuple[Function, ...]:
    """Each of these as a function of torch and as a method, where it exists."""
    owners = (torch, Tensor)
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return tuple(function for function in found if callable(function))


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Dual) else x


@rule(
    *named("size", "dim", "numel", "is_floating_point", "__len__", "new_zeros", "new_ones"),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(getattr(Tensor, name).__get__ for name in ("is_nested", "is_cpu")),
    *named("zeros_like", "ones_like", "randn_like"),
    kinds=BOTH,
)
def _constant(func: Function, x: Dual, *args: Any, **kwargs: Any) -> Any:
    return func(x.unsettled()[0], *args, **kwargs)


@rule(*named("mean", "sum", "neg", "clone", "flip", "roll", "repeat"), F.interpolate, kinds=BOTH)
@rule(F.avg_pool1d, F.avg_pool2d, F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, kinds=BOTH)
def _linear_map(func: Function, x: Dual, *args: Any, **kwargs: Any) -> Dual:
    return type(x)(func(x.value, *args, **kwargs), func(x.tangent, *args, **kwargs))


@rule(*named("reshape", "permute", "transpose", "squeeze", "unsqueeze", "expand"), kinds=BOTH)
@rule(
    *named("chunk", "split", "unbind", "unflatten", "float", "contiguous", "__getitem__"),
    kinds=BOTH,
)
def _view(func: Function, x: Dual, *args: Any, **kwargs: Any) -> Dual | tuple[Dual, ...]:
    value, tangent = func(x.value, *args, **kwargs), func(x.tangent, *args, **kwargs)
    if isinstance(value, Tensor):
        return x.viewed_as(value, tangent)
    return tuple(map(x.viewed_as, value, tangent))


@rule(Tensor.view, kinds=BOTH)
def _view_in_any_layout(_: Function, x: Dual, *shape: Any) -> Any:
    return _view(Tensor.reshape, x, *shape)  # convolutions may have moved the channels last


@rule(*named("flatten"), kinds=BOTH)
def _flatten(func: Function, x: Dual, start_dim: int = 0, end_dim: int = -1) -> Dual:
    value, tangent = x.settled()
    tangent = tangent if start_dim > 0 else x.tangent
    return x.viewed_as(func(value, start_dim, end_dim), func(tangent, start_dim, end_dim))


@rule(F.pad)
def _pad(_: Function, x: Dual, pad: Sequence[int], mode: str, value: float | None) -> Dual:
    return Dual(F.pad(x.value, pad, mode, value), F.pad(x.tangent, pad, mode))


@rule(torch.cat, torch.concat, torch.stack)
def _join(func: Function, parts: Sequence[Tensor], dim: int = 0) -> Dual:
    tangents = [x.tangent if isinstance(x, Dual) else torch.zeros_like(x) for x in parts]
    return Dual(func([_value(x) for x in parts], dim), func(tangents, dim))


@rule(*named("add", "__add__", "__radd__"), in_place=named("add_", "__iadd__"))
def _add(_: Function, a: Any, b: Any) -> Dual:
    value = _value(a) + _value(b)
    first, *rest = (x.tangent for x in (a, b) if isinstance(x, Dual))
    return Dual(value, sum(rest, first).to(value.dtype).expand_as(value))


@rule(*named("sub", "__sub__"), in_place=named("sub_", "__isub__"))
def _subtract(func: Function, a: Any, b: Any) -> Dual:
    return _add(func, a, -b)


@rule(Tensor.__rsub__)
def _subtract_from(func: Function, a: Any, b: Any) -> Dual:
    return _add(func, b, -a)


@rule(*named("mul", "__mul__", "__rmul__"), in_place=named("mul_", "__imul__"))
def _multiply(_: Function, a: Any, b: Any) -> Dual:
    return _product(torch.mul, a, b)


@rule(*named("matmul", "__matmul__", "mm", "bmm"))
def _product(func: Function, a: Any, b: Any) -> Dual:
    terms = [func(a.tangent, _value(b))] if isinstance(a, Dual) else []
    terms += [func(_value(a), b.tangent)] if isinstance(b, Dual) else []
    return Dual(func(_value(a), _value(b)), sum(terms[1:], terms[0]))


@rule(*named("div", "__truediv__"), in_place=named("div_", "__itruediv__"))
def _divide(_: Function, a: Dual, b: Any) -> Dual:
    if isinstance(b, Dual):
        raise NoRule("division by an activation")
    return Dual(a.value / b, a.tangent / b)
