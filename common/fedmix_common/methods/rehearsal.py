"""Means as extra records in every batch, so that a client keeps the classes that it lacks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmix_client.engines.batches import Block
from fedmix_common.data.records import Means
from fedmix_common.devices import to_device
from fedmix_common.experiment import Experiment
from fedmix_common.methods.targets import Targets

_MEANS_A_ROUND = 400
_SHARE_OF_A_BATCH = 0.4


@dataclass(frozen=True)
class Extended:
    """A block whose batches end in means."""

    block: Block
    x: Tensor
    labels: Tensor
    weights: Tensor  # of each row in its batch's mean loss
    local_weights: Tensor  # zero for a mean, which no local prior explains

    def weighted(self, targets: Targets) -> Targets:
        total, local = targets.total * self.weights, targets.local * self.local_weights
        return targets._replace(total=total, local=local)


def rehearsed_rows(experiment: Experiment) -> int:
    """How many means join a batch."""
    rows = max(1, round(_SHARE_OF_A_BATCH * experiment.train.batch_size))
    return rows if experiment.means.rehearse else 0


class Rehearsal:
    def __init__(
        self, experiment: Experiment, pool: Means, device: torch.device, rng: np.random.Generator
    ) -> None:
        rules = experiment.means
        self._device, self._rng, self._weight = device, rng, rules.rehearse
        self._extra = rehearsed_rows(experiment)
        picks = torch.from_numpy(rng.permutation(len(pool))[:_MEANS_A_ROUND])
        x, self._y = to_device(pool.x[picks], device), to_device(pool.y[picks], device)
        # Averaging shrank the spread around the classes' centres by the root of the group's size.
        # Without that spread, a model tells means from records and learns nothing from them.
        fit = to_device(torch.linalg.pinv(pool.y[picks]), device)
        centres = (self._y @ (fit @ x.flatten(1))).view_as(x)
        self._x = centres + (int(rules.group_size) * rules.fold) ** 0.5 * (x - centres)

    def extend(self, block: Block, x: Tensor, labels: Tensor) -> Extended:
        rows, batches, weights, start = [], [], [], 0
        means = len(x) + self._rng.integers(len(self._y), size=(len(block.batches), self._extra))
        for batch, extra in zip(block.batches, means, strict=True):
            own = np.arange(batch.start, batch.stop)
            size = len(own) + self._extra
            rows += [own, extra]
            weights += [(size / len(own), size / len(own))] * len(own)
            weights += [(self._weight * size / self._extra, 0.0)] * self._extra
            batches.append(slice(start, start + size))
            start += size
        order = to_device(torch.from_numpy(np.concatenate(rows)), self._device)
        both = to_device(torch.from_numpy(np.array(weights, np.float32)), self._device)
        x, labels = torch.cat([x, self._x])[order], torch.cat([labels, self._y])[order]
        return Extended(Block(block.positions, batches), x, labels, *both.split(1, dim=1))
