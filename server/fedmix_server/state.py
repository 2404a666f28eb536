"""The global model and what the coordinator carries with it from round to round."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedmix_common.experiment.rounds import Aggregate
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.optimiser import optimiser_step


@dataclass(frozen=True)
class GlobalState:
    """Never changed once made, so it can be stored while the next round trains."""

    round: int
    weights: FlatTensors
    velocity: dict[str, Tensor] = field(default_factory=dict)
    average: FlatTensors | None = None
    squares: dict[str, Tensor] = field(default_factory=dict)  # for Adam and Yogi
    server: dict[str, Tensor] = field(default_factory=dict)  # the method's
    clients: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # in a benchmark

    @property
    def delivered(self) -> FlatTensors:
        """The model that is evaluated and saved."""
        return self.average or self.weights


def advance(
    state: GlobalState, aggregated: FlatTensors, parameters: Collection[str], options: Aggregate
) -> GlobalState:
    """The next round's state. Only parameters are optimised: a variance could become negative."""
    if any(spec.name.endswith("running_var") for spec in aggregated.layout):
        for name, tensor in unpack(aggregated).items():
            if name.endswith("running_var"):
                tensor.clamp_(min=0)  # only a faulty site sends less, but it would make all NaN
    # Before the optimiser's step, while the parameters still fit BatchNorm's statistics.
    average = _averaged(state, aggregated, options.moving_average)
    velocity, squares = {}, {}
    if options.momentum or options.optimiser in ("adam", "yogi") or options.lr != 1:
        old, new = unpack(state.weights), unpack(aggregated)
        for name in parameters:
            # Zero, and not NaN, for an infinite constant such as an attention mask.
            change = (new[name].float() - old[name].float()).where(new[name] != old[name], 0)
            step, velocity[name], square = optimiser_step(
                change, state.velocity.get(name), state.squares.get(name), options
            )
            new[name] += step.sub_(change)
            if square is not None:
                squares[name] = square
    return replace(
        state,
        round=state.round + 1,
        weights=aggregated,
        velocity=velocity,
        average=average,
        squares=squares,
    )


def _averaged(state: GlobalState, weights: FlatTensors, decay: float) -> FlatTensors | None:
    if not decay:
        return None
    average = FlatTensors(weights.layout, weights.buffer.copy())
    if state.average:
        decay = min(decay, state.round / (state.round + 6))  # a short run must not lag behind
        old = unpack(state.average)
        for name, tensor in unpack(average).items():
            if tensor.is_floating_point():
                wide = torch.promote_types(tensor.dtype, torch.float32)
                mixed = tensor.to(wide) * (1 - decay) + old[name].to(wide) * decay
                tensor.copy_(mixed.where(tensor != old[name], tensor))  # constants stay exact
    return average
