"""How a tangent crosses BatchNorm, in PyTorch's fused kernels: its double backward is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import Dual, Function, rule


@rule(F.batch_norm)
def _batch_norm(
    func: Function,
    x: Dual,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Dual:
    value, tangent = x.value, x.tangent
    if not training:
        assert running_mean is not None
        out = func(value, running_mean, running_var, weight, bias, False, momentum, eps)
        origin = torch.zeros_like(running_mean)
        return Dual(out, func(tangent, origin, running_var, weight, None, False, momentum, eps))
    F._verify_batch_size(value.size())  # type: ignore[attr-defined]
    wide = torch.promote_types(value.dtype, torch.float32)
    weight = value.new_ones(value.shape[1], dtype=wide) if weight is None else weight
    bias = torch.zeros_like(weight) if bias is None else bias
    statistics = (running_mean, running_var, momentum, eps)
    return Dual(*_Normalise.apply(value, tangent, weight, bias, statistics))


class _Normalise(torch.autograd.Function):
    """With n the normalised input and s its deviation, the layer's Jacobian is symmetric:

    J v = weight / s * (v - mean(v) - n mean(v n)), which is what its backward kernel computes.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, tangent: Tensor, weight: Tensor, bias: Tensor, statistics: Any
    ) -> tuple[Tensor, Tensor]:
        running_mean, running_var, momentum, eps = statistics
        out, mean, inverse_std = torch.native_batch_norm(
            x, weight, bias, running_mean, running_var, True, momentum, eps
        )
        unweighted, along_n, _ = _jacobian(tangent, x, torch.ones_like(weight), mean, inverse_std)
        ctx.save_for_backward(x, weight, mean, inverse_std, unweighted, along_n)
        return out, unweighted * _by_channel(weight, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        """`g` and `u` are the gradients of the output and of its tangent, J t.

        The gradient of <u, J t> in x is -(n mean(u J t) + J t mean(u n) + J u mean(t n)) / s.
        """
        x, weight, mean, inverse_std, unweighted, t_along_n = ctx.saved_tensors
        d_x, d_weight, d_bias = _jacobian(g, x, weight, mean, inverse_std)
        d_tangent, u_along_n, _ = _jacobian(u, x, weight, mean, inverse_std)
        overlap = (u * unweighted).sum([0, *range(2, x.dim())], dtype=weight.dtype)
        scale = inverse_std * (-x.shape[1] / x.numel())
        d_x.addcmul_(
            x - _by_channel(mean, x), _by_channel(scale * weight * overlap * inverse_std, x)
        )
        d_x.addcmul_(unweighted, _by_channel(scale * weight * u_along_n, x))
        d_x.addcmul_(d_tangent, _by_channel(scale * t_along_n, x))
        return d_x, d_tangent, d_weight + overlap, d_bias, None


def _jacobian(v: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor) -> Any:
    """J v, and each channel's sums of v n and of v. The saved statistics already hold epsilon."""
    return torch.ops.aten.native_batch_norm_backward.default(
        v, x, weight, None, None, mean, inverse_std, True, 0.0, [True, True, True]
    )


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 2))
