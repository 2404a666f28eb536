"""Telling a run that has gone wrong from one that is merely noisy."""

import math

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.advice import likely_cause

# The paper's formula estimates a cross-entropy, which is never negative. A step this far below
# zero shows that training exploits the estimate. An epoch's mean would hide it: such steps are
# rare, and the ones after them are as far above.
_RUNAWAY_LOSS = -5.0


def check_losses(
    losses: list[float], experiment: Experiment, client: str, round_number: int
) -> None:
    wrong = [loss for loss in losses if not _RUNAWAY_LOSS < loss < math.inf]
    if wrong:
        raise DivergedError(
            f"Training diverged in round {round_number}: client {client}'s loss reached "
            f"{wrong[0]:.3g}. {likely_cause(experiment)}"
        )
