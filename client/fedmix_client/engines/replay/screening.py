"""Whether a model's Python does the same on every step, so that a recording can stand in for it."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmix_client.engines.replay.tape import Tape
from fedmix_common.models.layers import is_hooked

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Unrepeatable(Exception):
    """Says why every step must run the model."""


def record(step: Callable[[], Tensor], model: nn.Module, device: torch.device) -> Tape:
    """Takes up to three steps."""
    if is_hooked(model.modules()) or any(own._backward_hooks for own in model.parameters()):
        raise Unrepeatable("the model has hooks")
    before = _python_state(model)
    step()  # the first step finds its path to the derivative
    if _python_state(model) != before:
        raise Unrepeatable("the model keeps state, or draws random numbers, outside its tensors")
    tape = Tape(step, device)
    if tape.obstacle:
        raise Unrepeatable(tape.obstacle)
    if not tape.is_same_as(Tape(step, device)):
        raise Unrepeatable("two steps called different kernels")
    return tape


def _python_state(model: nn.Module) -> Any:
    numpy_state = np.random.get_state(legacy=False)["state"]
    draws = random.getstate(), numpy_state["key"].tobytes(), numpy_state["pos"]
    return draws, [fingerprint(vars(module)) for module in model.modules()]


def fingerprint(value: Any) -> Any:
    if isinstance(value, _GENERATORS):
        raise Unrepeatable("the model has a random generator of its own")
    if isinstance(value, dict):
        return {key: fingerprint(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [fingerprint(each) for each in value]
    return id(value) if isinstance(value, Tensor | nn.Module) else repr(value)
