"""torchvision's classifiers, always with fresh weights, so that nothing is downloaded."""

import difflib
from typing import Any

from torch import nn

from fedmix_common.errors import InputError

# The loss would leave their auxiliary heads untrained.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def torchvision_model(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    from torchvision import models

    classifiers = models.list_models(module=models)
    if name not in classifiers:
        close = difflib.get_close_matches(name, classifiers, n=3) or ["resnet18"]
        raise InputError(f"torchvision has no classifier {name!r}. Try {' or '.join(close)}.")
    if len(input_shape) != 3:
        raise InputError(f"torchvision:{name} takes images, not inputs of shape {input_shape}.")
    options: dict[str, Any] = {}
    if name in _WITH_AUXILIARY_HEADS:
        options = {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        options = {"image_size": input_shape[-1]}
    model: nn.Module = models.get_model(name, weights=None, num_classes=num_classes, **options)
    if input_shape[0] != 3:
        _set_input_channels(model, input_shape[0])
    return model


def _set_input_channels(model: nn.Module, channels: int) -> None:
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    first.in_channels = channels
    first.weight = nn.Parameter(
        first.weight.new_empty(len(first.weight), channels, *first.kernel_size)
    )
    first.reset_parameters()
