"""A bound on each update's size, which the coordinator enforces."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedmix_common.tensors.codec import runs, unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.change import BLOCK, check_range
from fedmix_common.updates.rules import LARGEST_CHANGES
from fedmix_common.updates.stage import Stage


@dataclass
class Clip(Stage):
    """Buffers get the same bound apart, or BatchNorm's statistics would use it all up."""

    most: float
    parameters: Collection[str]

    def at_coordinator(self, update: FlatTensors) -> FlatTensors:
        check_range(runs(update), update.layout, LARGEST_CHANGES)
        floats = {name: own for name, own in unpack(update).items() if own.is_floating_point()}
        self._shorten([own for name, own in floats.items() if name in self.parameters])
        self._shorten([own for name, own in floats.items() if name not in self.parameters])
        return update

    def _shorten(self, parts: Sequence[Tensor]) -> None:
        # numpy's sum gives the same bits on any number of threads, and torch's does not.
        blocks = (block.double().numpy() for own in parts for block in own.flatten().split(BLOCK))
        norm = math.sqrt(math.fsum(np.square(block).sum() for block in blocks))
        for own in parts:
            own.mul_(self.most / max(norm, self.most))
