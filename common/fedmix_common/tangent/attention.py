"""How a tangent crosses attention: each call is spelt out in functions that have rules."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import Dual, Function, NoRule, rule

_HEADS = inspect.signature(F.multi_head_attention_forward)
_UNCOVERED = (
    *("bias_k", "bias_v", "add_zero_attn", "static_k", "static_v", "use_separate_proj_weight"),
    *("attn_mask", "key_padding_mask", "is_causal"),
)


def _weights(query: Any, key: Any, dropout: float, scale: float | None = None) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return F.dropout(((query * scale) @ key.transpose(-2, -1)).softmax(-1), dropout)


@rule(F.scaled_dot_product_attention)
def _attention(
    _: Function,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if attn_mask is not None or is_causal:
        raise NoRule("masked attention")
    out: Tensor = _weights(query, key, dropout_p, scale) @ value
    return out


@rule(F.multi_head_attention_forward)
def _self_attention(_: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    bound = _HEADS.bind(*args, **kwargs)
    bound.apply_defaults()
    given, x = bound.arguments, args[0]
    if any(given[name] is not None and given[name] is not False for name in _UNCOVERED):
        raise NoRule("attention with a mask or extra keys")
    if not (isinstance(x, Dual) and x is given["key"] is given["value"] and x.dim() == 3):
        raise NoRule("attention from one sequence to another")
    length, batch, width = x.shape
    projected = F.linear(x, given["in_proj_weight"], given["in_proj_bias"])
    heads = projected.reshape(length, batch, 3, given["num_heads"], -1).permute(2, 1, 3, 0, 4)
    query, key, value = heads.contiguous().unbind()
    weights = _weights(query, key, given["dropout_p"] if given["training"] else 0.0)
    mixed = torch.matmul(weights, value).permute(2, 0, 1, 3).reshape(length, batch, width)
    out = F.linear(mixed, given["out_proj_weight"], given["out_proj_bias"])
    if not given["need_weights"]:
        return out, None
    return out, weights.mean(1) if given["average_attn_weights"] else weights
