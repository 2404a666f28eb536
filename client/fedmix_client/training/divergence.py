"""Telling a run that has gone wrong from one that is merely noisy, and naming the cause."""

import math

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment

# The paper's formula estimates a cross-entropy, which is never negative. A step this far below
# zero shows that training exploits the estimate. An epoch's mean would hide it: such steps are
# rare, and the ones after them are as far above.
_RUNAWAY_LOSS = -5.0


def check_losses(
    losses: list[float], experiment: Experiment, client: str, round_number: int
) -> None:
    wrong = [loss for loss in losses if not _RUNAWAY_LOSS < loss < math.inf]
    if not wrong:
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
        f"Training diverged in round {round_number}: client {client}'s loss reached "
        f"{wrong[0]:.3g}. {cause}"
    )
