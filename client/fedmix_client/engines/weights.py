"""A model's parameters and buffers, by name."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@torch.no_grad()
def copy_by_name(to: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    if names := list(to.keys() & source.keys()):
        torch._foreach_copy_([to[name] for name in names], [source[name] for name in names])


def share_memory(model: nn.Module, other: nn.Module) -> bool:
    ours, theirs = (
        {own.untyped_storage().data_ptr() for own in tensors_of(each).values() if own.numel()}
        for each in (model, other)
    )
    return not ours.isdisjoint(theirs)
