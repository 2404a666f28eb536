"""Telling a run that has gone wrong from one that is merely noisy, and naming the cause."""

import math

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment

# The paper's formula estimates a cross-entropy, which is never negative. One step may dip below
# zero, but a mean this far below shows that training exploits the estimate.
_RUNAWAY_LOSS = -1.0


def check_loss(loss: float, experiment: Experiment, client: str, round_number: int) -> None:
    if math.isfinite(loss) and loss > _RUNAWAY_LOSS:
        return
    if experiment.method.name == "fedmix" and experiment.method.expand == "loss":
        cause = (
            'The likely cause is method.expand = "loss": the paper\'s formula has no lower bound. '
            'Use "logits", or lower method.lam or train.lr.'
        )
    else:
        cause = (
            f"The likely cause is too large a step: lower train.lr (now {experiment.train.lr:g}), "
            "and check the data for extreme values."
        )
    raise DivergedError(
        f"Training diverged in round {round_number}: client {client}'s loss is {loss:.3g}. {cause}"
    )
