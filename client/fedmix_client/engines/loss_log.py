"""A client's losses, which tell a run that has gone wrong from one that is merely noisy."""

import math

import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.advice import likely_cause

# The paper's formula estimates a cross-entropy, which is never negative. A step this far below
# zero shows that training exploits the estimate. An epoch's mean would hide it: such steps are
# rare, and the ones after them are as far above.
_RUNAWAY_LOSS = -5.0
_STEPS_UNREAD = 250  # reading losses waits for a GPU, so it is done seldom


class LossLog:
    def __init__(
        self, experiment: Experiment, client: str, round_number: int, weights: list[Tensor]
    ) -> None:
        self._experiment, self._client, self._round = experiment, client, round_number
        self._weights = weights
        self._least = -math.inf if experiment.method.is_custom else _RUNAWAY_LOSS
        self._unread: list[Tensor] = []
        self._arriving: Tensor | None = None
        self._steps = 0
        self._values: list[float] = []

    @property
    def is_due(self) -> bool:
        return self._steps - len(self._values) >= _STEPS_UNREAD

    def add(self, losses: Tensor, steps: int = 1) -> None:
        self._unread.append(losses)
        self._steps += steps

    @torch.no_grad()
    def fetch(self) -> Tensor:
        """Start the copy to the host. Once the stream is idle, `read` then waits for nothing."""
        if self._arriving is None:
            # No loss has seen the last step's result.
            zero_if_finite = 0 * torch.stack(torch._foreach_norm(self._weights, 1)).sum()
            values = torch.hstack([*self._unread, zero_if_finite])
            self._arriving, self._unread = values.to("cpu", non_blocking=True), []
        return self._arriving

    def read(self) -> None:
        arriving, self._arriving = self.fetch(), None
        if self._weights[0].is_cuda:
            torch.cuda.current_stream(self._weights[0].device).synchronize()
        values = arriving.tolist()
        self._check(values)
        self._values += values[:-1]

    def mean(self) -> float | None:
        self.read()
        return math.fsum(self._values) / len(self._values) if self._values else None

    def _check(self, losses: list[float]) -> None:
        if wrong := [loss for loss in losses if not self._least < loss < math.inf]:
            raise DivergedError(
                f"Training diverged in round {self._round}: client {self._client}'s loss reached "
                f"{wrong[0]:.3g}. {likely_cause(self._experiment)}"
            )
