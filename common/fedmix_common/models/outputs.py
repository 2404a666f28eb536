"""From what a model returns to its logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedmix_common.errors import InputError


def as_logits(output: object) -> Tensor:
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):
        logits = logits.get("logits")
    elif isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__} without logits. Return them as a "
            'tensor, first in a tuple or list, under "logits" in a dict, or as `.logits`.'
        )
    # `squeeze()` takes the batch's axis from a batch of one.
    return logits.unsqueeze(0) if logits.dim() == 1 else logits


def widen(tensor: Tensor) -> Tensor:
    """Losses are computed in at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
