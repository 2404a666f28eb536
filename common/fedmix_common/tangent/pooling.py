"""How a tangent crosses max pooling: it is read at the positions that the value chose."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import BOTH, Dual, Function, NoRule, rule


@rule(F.max_pool2d, torch.max_pool2d, kinds=BOTH)
def _max_pool2d(
    _: Function,
    x: Dual,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Dual:
    value, tangent = x.unsettled()
    if return_indices or value.dim() != 4:
        raise NoRule("max pooling with indices or without a batch")
    window = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    pooled, indices = F.max_pool2d_with_indices(value, *window)
    return type(x)(pooled, _Pick.apply(tangent, value.detach(), indices, window), x.owes_relu)


@rule(F.max_pool1d, kinds=BOTH)
def _max_pool1d(
    func: Function,
    x: Dual,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **kwargs: Any,
) -> Dual:
    given = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    window: list[Any] = [(up, along if isinstance(along, int) else along[0]) for up, along in given]
    flat = _max_pool2d(func, type(x)(x.value[:, :, None], x.tangent[:, :, None]), *window, **kwargs)
    return type(x)(flat.value.squeeze(2), flat.tangent.squeeze(2))


class _Pick(torch.autograd.Function):
    """A gather with pooling's backward kernel. Its own adds in no fixed order on a GPU."""

    @staticmethod
    def forward(ctx: Any, tangent: Tensor, value: Tensor, indices: Tensor, window: Any) -> Tensor:
        ctx.save_for_backward(value, indices)
        ctx.window = window
        # Channels last, where a shared tangent serves the whole batch without being repeated.
        rows, channels = tangent.shape[:2]
        indices = indices.permute(0, 2, 3, 1)
        flat = tangent.permute(0, 2, 3, 1).flatten(1, 2)
        picked = flat.gather(1, indices.reshape(rows, -1, channels))
        return picked.view(indices.shape).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        value, indices = ctx.saved_tensors
        spread = torch.ops.aten.max_pool2d_with_indices_backward.default
        # Autograd sums the rows of a shared tangent.
        return spread(gradient.to(value.dtype), value, *ctx.window, indices), None, None, None
