"""Which of a model's tensors travel in every round. The rest are its base, which travels once."""

import copy

import torch
from torch import Tensor, nn

from fedmix_common.memory import passes
from fedmix_common.methods.base import Method
from fedmix_common.methods.custom import HookError
from fedmix_common.models.layers import frozen_layers, start_training
from fedmix_common.seeds import seeded_torch

_SMALL_BUFFER = 4096  # values; a small one may count steps, and costs next to nothing to send


def local_names(model: nn.Module, method: Method) -> set[str]:
    names = set(method.local_names(model))
    if unknown := names - model.state_dict().keys():
        raise HookError("local_names", f"the model's state_dict has no {min(unknown)!r}.")
    return names


def frozen_names(model: nn.Module, example: Tensor) -> set[str]:
    """The tensors that neither gradients nor a training pass change."""
    state, frozen = model.state_dict(keep_vars=True), list(frozen_layers(model))
    in_frozen_layer = {id(buffer) for layer in frozen for buffer in layer.buffers()}
    candidates = {
        name
        for name, tensor in state.items()
        if not tensor.requires_grad
        and (
            isinstance(tensor, nn.Parameter)
            or id(tensor) in in_frozen_layer
            or tensor.numel() > _SMALL_BUFFER
        )
    }
    unchanged: set[str] = set()

    def try_a_pass() -> bool:
        trial = copy.deepcopy(model)
        start_training(trial, list(frozen_layers(trial)))
        with seeded_torch(0), torch.no_grad():
            trial(torch.randn_like(example) if example.is_floating_point() else example)
        after = trial.state_dict()
        unchanged.update(name for name in candidates if torch.equal(state[name], after[name]))
        return True

    return unchanged if candidates and passes(try_a_pass) else set()
