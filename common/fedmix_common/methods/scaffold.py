"""SCAFFOLD (Karimireddy et al., 2020, option II), with every control variate kept here.

Any worker may train any client, so workers keep nothing. Each task comes with a `drift`: the whole
move that the correction causes in a round, which the worker spreads evenly over its steps.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedmix_common import limits
from fedmix_common.errors import InputError
from fedmix_common.experiment.learning import Train
from fedmix_common.tensors.codec import pack
from fedmix_common.tensors.flat import FlatTensors, values_in
from fedmix_common.updates.change import Change
from fedmix_server.workers.registry import Attempt


def check_room(model: FlatTensors, clients: int) -> None:
    needed = 4 * clients * values_in(model.layout)
    if needed > limits.SCAFFOLD_BYTES:
        raise InputError(
            f"aggregate.scaffold keeps a model's worth of values for each client: {needed:,} "
            f"bytes, past the limit of {limits.SCAFFOLD_BYTES:,}. Use fewer clients."
        )


class Scaffold:
    """One round. A control estimates a client's gradient: flat, and in the model's order."""

    def __init__(
        self,
        controls: Mapping[str, Tensor],
        roster: Mapping[str, int],
        model: FlatTensors,
        train: Train,
        round_number: int,
    ) -> None:
        self._controls = controls
        self._train, self._round = train, round_number
        self._shared = torch.zeros(values_in(model.layout))
        total = sum(roster.values())
        for client in sorted(controls.keys() & roster.keys()):
            self._shared.add_(controls[client], alpha=roster[client] / total)

    def drift_for(self, attempt: Attempt) -> FlatTensors:
        return pack({"drift": self._drift(attempt)})

    def controls_after(self, attempt: Attempt, changes: Sequence[Change]) -> dict[str, Tensor]:
        moved = torch.cat([change.values.float() for change in changes])
        return {attempt.clients[0]: (self._drift(attempt) - moved) / self._reach(attempt.records)}

    def _drift(self, attempt: Attempt) -> Tensor:
        (client,) = attempt.clients
        return (self._controls.get(client, 0.0) - self._shared) * self._reach(attempt.records)

    def _reach(self, records: int) -> float:
        """How far a gradient of 1 takes this client in the round."""
        steps = self._train.epochs * math.ceil(records / self._train.batch_size)
        return steps * self._train.rate_in(self._round)
