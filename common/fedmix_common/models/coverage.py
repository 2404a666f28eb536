"""Whether a privacy budget covers a model."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from fedmix_common.errors import InputError
from fedmix_common.models.layers import batch_norms, frozen_layers, start_training
from fedmix_common.seeds import seeded_torch


def check_covered(model: nn.Module, example: Tensor) -> None:
    """Only gradients get noise, so nothing else in the model may learn from the records."""
    trial = copy.deepcopy(model)
    start_training(trial, list(frozen_layers(trial)))
    if any(layer.training for layer in batch_norms(trial)):
        raise InputError(
            "A privacy budget cannot cover BatchNorm, whose statistics come from whole batches and "
            "get no noise. Use GroupNorm, or freeze those layers with requires_grad_(False).eval()."
        )
    before = {
        name: own.clone() for name, own in chain(trial.named_parameters(), trial.named_buffers())
    }
    with seeded_torch(0, example.device), torch.no_grad():
        trial(example[:1] + torch.rand_like(example[:1]))
    for name, own in chain(trial.named_parameters(), trial.named_buffers()):
        if name not in before or not torch.equal(own, before[name]):
            raise InputError(
                f"A privacy budget cannot cover this model, since a forward pass changes its {name}"
                ", which gets no noise. Use layers that keep no statistics, such as GroupNorm."
            )
