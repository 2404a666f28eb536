"""From a model's name to the function that makes it."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import cast

from torch import nn

from fedmix_common.errors import InputError
from fedmix_common.models.builtin import BUILT_IN
from fedmix_common.models.vision import torchvision_model
from fedmix_common.user_code import run_file

ModelFactory = Callable[[tuple[int, ...], int], nn.Module]


def resolve_factory(name: str) -> ModelFactory:
    """Find a factory. `FILE.py:NAME` and `MODULE:NAME` run that code, so trust their source."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, attribute = name.rpartition(":")
    if source == "torchvision":
        return partial(torchvision_model, attribute)
    if not source:
        raise InputError(
            f"Unknown model {name!r}. Use {', '.join(BUILT_IN)}, torchvision:NAME or FILE.py:NAME."
        )
    try:
        module = run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    factory = getattr(module, attribute, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise InputError(f"{source} has no function {attribute}(input_shape, num_classes).")
    return cast(ModelFactory, factory)
