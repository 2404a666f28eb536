"""The global model and what the coordinator carries with it from round to round."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedmix_common.experiment.rounds import Aggregate
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.optimiser import optimiser_step

_LEAST_GAIN = 1e-4  # of the loss


@dataclass(frozen=True)
class Best:
    """The round with the lowest validation loss so far."""

    round: int
    loss: float
    records: int
    weights: FlatTensors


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
    best: Best | None = None

    @property
    def candidate(self) -> FlatTensors:
        """The model that is evaluated."""
        return self.average or self.weights

    @property
    def delivered(self) -> FlatTensors:
        return self.best.weights if self.best else self.candidate

    @property
    def delivered_round(self) -> int:
        return self.best.round if self.best else self.round

    def validated(self, loss: float, records: int) -> "GlobalState":
        """Losses on other records do not compare, so those on more records take over."""
        best = self.best
        if best and (-records, loss) >= (-best.records, best.loss * (1 - _LEAST_GAIN)):
            return self
        return replace(self, best=Best(self.round, loss, records, self.candidate))

    def has_stalled(self, patience: int | None) -> bool:
        return bool(patience and self.best and self.round - self.best.round >= patience)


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
