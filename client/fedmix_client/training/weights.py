"""The round's global weights, to which the model returns before each client."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class GlobalWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # With the buffers outside the state_dict, which must not pass between clients either.
        self._saved = {name: own.detach().clone() for name, own in tensors_of(self._model).items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        self._model.load_state_dict(state)  # checks names and shapes
        copy_by_name(self._saved, state)

    def restore(self) -> None:
        copy_by_name(tensors_of(self._model), self._saved)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@torch.no_grad()
def copy_by_name(to: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    for name in to.keys() & source.keys():
        to[name].copy_(source[name])
