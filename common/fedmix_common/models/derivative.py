"""Noticing a model that cuts off the derivative which FedMix needs."""

import logging
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor, nn

from fedmix_common.memory import passes
from fedmix_common.models.layers import inspecting
from fedmix_common.models.outputs import as_logits

log = logging.getLogger("fedmix")


def lacks_derivative(model: nn.Module, layer: nn.Module | None, x: Tensor) -> bool:
    """Whether no gradient leads from the logits to the layer's output, or else to the input."""
    shift = torch.zeros((), device=x.device, requires_grad=True)

    @torch.enable_grad()
    def shifted(mixed: Tensor) -> Tensor:
        return mixed + shift

    def is_unused() -> bool:
        with inspecting(model), torch.enable_grad(), ExitStack() as hooks:
            if layer is not None:
                hooks.enter_context(layer.register_forward_hook(lambda *call: shifted(call[2])))
            total = as_logits(model(shifted(x) if layer is None else x)).sum()
            return torch.autograd.grad(total, shift, allow_unused=True)[0] is None

    return passes(is_unused)


@cache  # a process builds the model several times, and says this once
def warn_of_no_derivative() -> None:
    log.warning(
        "This model's FedMix term is zero, as under method.expand = none: no gradient leads from "
        "its logits back to what is mixed, as after torch.no_grad() or detach(). Freeze layers "
        "with requires_grad_(False) instead, or set method.name = naivemix."
    )
