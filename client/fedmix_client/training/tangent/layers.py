"""How a tangent crosses the layers of `torch.nn`. Each rule gets the function that was called."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_client.training.tangent.dual import Dual, Function, NoRule, rule

_LARGE_WEIGHT = 2**16  # from here, a second pass over a weight costs more than joining two inputs


@rule(F.linear)
def _linear(_: Function, x: Dual, weight: Tensor, bias: Tensor | None = None) -> Dual:
    value, tangent = x.settled()
    if value.dim() < 2:
        raise NoRule("a linear layer without a batch")
    if weight.numel() < _LARGE_WEIGHT:
        return Dual(F.linear(value, weight, bias), F.linear(tangent, weight))
    return _together(F.linear(torch.cat([value, tangent]), weight), len(value), bias, 0)


@rule(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d)
def _convolution(
    func: Function, x: Dual, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Dual:
    both = torch.cat(x.settled())
    if both.dim() < weight.dim():
        raise NoRule("a convolution without a batch")
    if both.dim() == 4 and weight.numel() < _LARGE_WEIGHT:  # so that pooling is vectorised
        weight = weight.to(memory_format=torch.channels_last)
    out = func(both, weight, None, *args, **kwargs)
    return _together(out, len(x.value), bias, out.dim() - 2)


def _together(both: Tensor, rows: int, bias: Tensor | None, trailing_dims: int) -> Dual:
    """One call served the value and the tangent, so the weights were read only once."""
    value, tangent = both.split_with_sizes([rows, len(both) - rows])
    if bias is not None:
        bias = bias.to(both.dtype).view(-1, *[1] * trailing_dims)
    return Dual(value, tangent, bias)


@rule(F.relu, torch.relu, Tensor.relu, in_place=(torch.relu_, Tensor.relu_))
def _relu(_: Function, x: Dual) -> Dual:
    return Dual(*x.unsettled(), x.owed_bias, owes_relu=True)


@rule(F.max_pool2d, torch.max_pool2d)
def _max_pool(
    _: Function, x: Dual, *args: Any, return_indices: bool = False, **kwargs: Any
) -> Dual:
    by_channel = x.owed_bias is None or x.owed_bias.dim() == 3
    value, tangent = x.unsettled() if by_channel else x.settled()
    if return_indices or value.dim() != 4:
        raise NoRule("max_pool2d with indices or without a batch")
    pooled, indices = F.max_pool2d_with_indices(value, *args, **kwargs)
    # Channels last, where a shared tangent serves the whole batch without being repeated.
    rows, channels = tangent.shape[:2]
    indices = indices.permute(0, 2, 3, 1)
    picked = (
        tangent.permute(0, 2, 3, 1).flatten(1, 2).gather(1, indices.reshape(rows, -1, channels))
    )
    return Dual(pooled, picked.view(indices.shape).permute(0, 3, 1, 2), x.owed_bias, x.owes_relu)


@rule(F.max_pool1d)
def _max_pool1d(
    _: Function, x: Dual, *args: Any, return_indices: bool = False, **kwargs: Any
) -> Dual:
    if return_indices:
        raise NoRule("max_pool1d with indices")
    pooled, indices = F.max_pool1d_with_indices(x.value, *args, **kwargs)
    return Dual(pooled, x.tangent.gather(-1, indices))


@rule(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
def _dropout(func: Function, x: Dual, p: float = 0.5, training: bool = True) -> Dual:
    if not training or not p:
        return x
    mask = func(x.value.new_ones(x.value.shape), p, training)
    return Dual(x.value * mask, x.tangent * mask)


@rule(F.hardsigmoid)
def _hardsigmoid(func: Function, x: Dual) -> Dual:
    return Dual(func(x.value), x.tangent * (x.value.abs() < 3) / 6)


@rule(torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid, torch.exp, Tensor.exp)
@rule(F.gelu, F.silu, F.elu, F.selu, F.mish, F.softplus, F.prelu)
@rule(F.leaky_relu, F.relu6, F.hardtanh, F.hardswish)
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
