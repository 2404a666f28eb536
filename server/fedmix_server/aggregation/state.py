"""The global model and what the coordinator carries with it from round to round."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedmix_common.experiment.rounds import Aggregate
from fedmix_common.tensors.bundle import Bundle
from fedmix_common.tensors.codec import unpack


@dataclass(frozen=True)
class GlobalState:
    """Never changed once made, so it can be stored while the next round trains."""

    round: int
    weights: Bundle
    velocity: dict[str, Tensor] = field(default_factory=dict)
    average: Bundle | None = None

    @property
    def delivered(self) -> Bundle:
        """The model that is evaluated and saved."""
        return self.average or self.weights


def advance(
    state: GlobalState, aggregated: Bundle, parameters: Collection[str], options: Aggregate
) -> GlobalState:
    """The next round's state. Momentum moves parameters only: it could make a variance negative."""
    velocity = {}
    if options.momentum:
        old, new = unpack(state.weights), unpack(aggregated)
        for name in parameters:
            carried = state.velocity.get(name, torch.zeros(())) * options.momentum
            velocity[name] = new[name] - old[name] + carried
            new[name] += carried
    if any(spec.name.endswith("running_var") for spec in aggregated.layout):
        for name, tensor in unpack(aggregated).items():
            if name.endswith("running_var"):
                tensor.clamp_(min=0)  # only a faulty site sends less, but it would make all NaN
    average = _averaged(state, aggregated, options.moving_average)
    return GlobalState(state.round + 1, aggregated, velocity, average)


def _averaged(state: GlobalState, weights: Bundle, decay: float) -> Bundle | None:
    if not decay:
        return None
    average = Bundle(weights.layout, weights.buffer.copy())
    if state.average:
        decay = min(decay, state.round / (state.round + 1))  # a plain mean at first
        old = unpack(state.average)
        for name, tensor in unpack(average).items():
            if tensor.is_floating_point():
                tensor.mul_(1 - decay).add_(old[name] * decay)
    return average
