"""Choices that follow from the model, batch and kind of device. Timing would make runs differ."""

import torch
from torch import Tensor, nn

from fedmix_client.engines.replay.batch_feeder import MOST_BATCHES
from fedmix_common.devices import has_bf16_instructions
from fedmix_common.experiment.learning import Train
from fedmix_common.memory import passes
from fedmix_common.models.layers import inspecting, multiply_adds

_HEAVY_STEP = 10**9  # multiply-adds in a batch's forward pass; from here, kernels are all the cost
_USES_OF_A_WEIGHT = 200  # in that pass; with fewer, converting weights eats what bf16 gains
_WIDE_RNN = 128
_MOST_LANES = 16


def choose_precision(train: Train, model: nn.Module, example: Tensor) -> str:
    """`auto` is bf16 for heavy networks of convolutions and linear layers, on CPUs built for it."""
    if train.precision != "auto":
        return train.precision
    weighted = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    if (
        example.is_cpu
        and has_bf16_instructions()
        and all(type(layer) in (nn.Conv2d, nn.Linear) for layer in weighted)
        and all(getattr(layer, "groups", 1) == 1 for layer in weighted)
    ):
        work = train.batch_size * multiply_adds(model, example)
        weights = sum(own.numel() for own in model.parameters())
        if work >= max(_HEAVY_STEP, _USES_OF_A_WEIGHT * weights) and _runs_in_bf16(model, example):
            return "bf16"
    return "fp32"


def is_worth_replaying(train: Train, model: nn.Module, example: Tensor) -> bool:
    """On a CPU, recording a wide RNN's thousands of calls takes seconds, and gains little."""
    widths = [layer.hidden_size for layer in model.modules() if isinstance(layer, nn.RNNBase)]
    is_narrow = max(widths, default=0) < _WIDE_RNN
    return not example.is_cpu or (is_narrow and _is_light(train, model, example))


def steps_at_once(train: Train, model: nn.Module, example: Tensor) -> int:
    """A GPU takes a light step faster than the host can hand it the next batch."""
    return MOST_BATCHES if example.is_cuda and _is_light(train, model, example) else 1


def _is_light(train: Train, model: nn.Module, example: Tensor) -> bool:
    return train.batch_size * multiply_adds(model, example) < _HEAVY_STEP


def count_lanes(device: torch.device) -> int:
    """How many clients may train side by side, once one has shown the memory that it takes."""
    if device.type != "cuda":
        return 1
    spare = torch.cuda.mem_get_info(device)[0] // 4  # other workers may share the card
    return min(_MOST_LANES, 1 + spare // torch.cuda.memory_reserved(device))


def takes_channels_last(model: nn.Module) -> bool:
    """It is the faster layout, but a user's own `forward` may `view` the usual one."""
    is_stock = all(type(layer).__module__.startswith("torch.nn.") for layer in model.modules())
    return is_stock and all(own.dim() <= 4 for own in model.parameters())


def _runs_in_bf16(model: nn.Module, example: Tensor) -> bool:
    with inspecting(model), torch.autocast("cpu", torch.bfloat16):
        return passes(lambda: model(example) is not None)
