"""How a tangent crosses the layers of `torch.nn`. Each rule gets the function that was called."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import BOTH, Dual, Function, NoRule, rule

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d)
_LARGE_WEIGHT = 2**16
_aten = torch.ops.aten


@rule(F.linear, *CONVOLUTIONS)
def _weighted(
    func: Function, x: Dual, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Dual:
    value, tangent = x.settled()
    if value.dim() < weight.dim():
        raise NoRule("a layer without a batch")
    weight = ready(weight)
    if func is F.linear and weight.numel() < _LARGE_WEIGHT:
        return Dual(func(value, weight, bias), func(tangent, weight))
    # A second call, with its pass over the weights, would cost more than joining the two inputs.
    both = func(torch.cat([value, tangent]), weight, None, *args, **kwargs)
    value, tangent = both.split_with_sizes([len(value), len(tangent)])
    if bias is not None:
        value = value + bias.to(both.dtype).view(-1, *[1] * (weight.dim() - 2))
    return Dual(value, tangent)


def ready(weight: Tensor) -> Tensor:
    """Converted once for two uses. Channels go last, where pooling is vectorised."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype == torch.float32:
        weight = weight.to(torch.get_autocast_dtype(device))
    if weight.dim() == 4 and weight.numel() < _LARGE_WEIGHT:
        weight = weight.to(memory_format=torch.channels_last)
    return weight


@rule(F.relu, torch.relu, Tensor.relu, in_place=(torch.relu_, Tensor.relu_), kinds=BOTH)
def _relu(_: Function, x: Dual) -> Dual:
    return type(x)(*x.unsettled(), owes_relu=True)


@rule(F.leaky_relu, kinds=BOTH)
def _leaky_relu(func: Function, x: Dual, negative_slope: float = 0.01) -> Dual:
    slope = _aten.leaky_relu_backward.default
    tangent = slope(x.tangent, x.value.detach(), negative_slope, False)
    return type(x)(func(x.value, negative_slope), tangent)


@rule(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, kinds=BOTH)
def _dropout(func: Function, x: Dual, p: float = 0.5, training: bool = True) -> Dual:
    if not training or not p:
        return x
    mask = func(x.value.new_ones(x.value.shape), p, training)
    return type(x)(x.value * mask, x.tangent * mask)


@rule(F.hardsigmoid)
def _hardsigmoid(func: Function, x: Dual) -> Dual:
    return Dual(func(x.value), x.tangent * (x.value.abs() < 3) / 6)


@rule(torch.tanh, Tensor.tanh)
def _tanh(_: Function, x: Dual) -> Dual:
    return Dual(*tanh(x.value, x.tangent))


@rule(torch.sigmoid, Tensor.sigmoid)
def _sigmoid(_: Function, x: Dual) -> Dual:
    return Dual(*sigmoid(x.value, x.tangent))


def tanh(value: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
    out = value.tanh()
    return out, _aten.tanh_backward.default(tangent, out)


def sigmoid(value: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
    out = value.sigmoid()
    return out, _aten.sigmoid_backward.default(tangent, out)


@rule(F.gelu)
def _gelu(func: Function, x: Dual, **kwargs: Any) -> Dual:
    return Dual(func(x.value, **kwargs), _aten.gelu_backward.default(x.tangent, x.value, **kwargs))


@rule(torch.exp, Tensor.exp, F.silu, F.elu, F.selu, F.mish, F.softplus, F.prelu)
@rule(F.relu6, F.hardtanh, F.hardswish)
@rule(F.softmax, torch.softmax, Tensor.softmax, F.instance_norm)
def _symmetric(func: Function, x: Dual, *args: Any, **kwargs: Any) -> Dual:
    """With a symmetric Jacobian, the function's own backward pass maps the tangent."""
    value = x.value if x.value.requires_grad else x.value.detach().requires_grad_()
    out = func(value, *args, **kwargs)
    return Dual(out, torch.autograd.grad(out, value, x.tangent, create_graph=True)[0])


@rule(F.log_softmax, torch.log_softmax, Tensor.log_softmax)
def _log_softmax(_: Function, x: Dual, dim: int, dtype: None = None, _stacklevel: int = 3) -> Dual:
    out = x.value.log_softmax(dim, dtype=dtype)
    return Dual(out, x.tangent - (out.exp() * x.tangent).sum(dim, keepdim=True))


@rule(F.layer_norm, F.group_norm)
def _norm_then_affine(
    func: Function, x: Dual, over: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Dual:
    """Their weights vary within a normalised group, which breaks the symmetry."""
    value, tangent = _symmetric(func, x, over, eps=eps).settled()
    spread = (..., *[None] * (value.dim() - 2 if func is F.group_norm else 0))
    if weight is not None:
        value, tangent = value * weight[spread], tangent * weight[spread]
    return Dual(value if bias is None else value + bias[spread], tangent)
