"""The coordinator's step along a round's mean change, after Reddi et al., 2021."""

import torch
from torch import Tensor

from fedmix_common.experiment.rounds import Aggregate

_SQUARES_DECAY = 0.99
_ADAPTIVITY = 1e-3  # the paper's tau


def optimiser_step(
    change: Tensor, velocity: Tensor | None, squares: Tensor | None, options: Aggregate
) -> tuple[Tensor, Tensor, Tensor | None]:
    """One parameter's step, and its new velocity and squares."""
    velocity = change if velocity is None else change.add(velocity, alpha=options.momentum)
    if options.optimiser == "sgd":
        return options.lr * velocity, velocity, None
    if options.optimiser == "nesterov":
        return options.lr * change.add(velocity, alpha=options.momentum), velocity, None
    squares = torch.full_like(change, _ADAPTIVITY**2) if squares is None else squares
    gap = change.square() - squares
    pull = gap if options.optimiser == "adam" else gap.sign() * change.square()
    squares = squares.add(pull, alpha=1 - _SQUARES_DECAY)
    step = options.lr * (1 - options.momentum) * velocity / (squares.sqrt() + _ADAPTIVITY)
    return step, velocity, squares
