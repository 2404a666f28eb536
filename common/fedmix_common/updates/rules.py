"""Rules that bear a few harmful updates."""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.change import BLOCK, change_layout, check_range, moved

LARGEST_CHANGES = [2.0**40] * 3  # for each type, so that no sum or square overflows


def most_weight(experiment: Experiment, records: Mapping[str, int]) -> float:
    """The most records that count. No defence would hold if a site could outweigh the rest."""
    if experiment.aggregate.rule != "mean":
        return 1
    is_capped = experiment.aggregate.clip and experiment.is_sites_run and records
    return 10 * median_low(records.values()) if is_capped else math.inf


class TrimmedMean:
    """Each weight's mean without its extremes. Trimming half leaves the median.

    Updates count equally, since a site's own word on its records would let it outvote the rest.
    """

    def __init__(self, model: FlatTensors, trim: float) -> None:
        self._model, self._trim = model, trim
        self._changes: list[Sequence[Tensor]] = []

    def add(self, change: Sequence[Tensor], weight: int) -> None:
        check_range(change, change_layout(self._model.layout), LARGEST_CHANGES)
        self._changes.append(change)

    def result(self) -> FlatTensors:
        count = len(self._changes)
        cut = min(math.ceil(round(self._trim * count, 9)), (count - 1) // 2)
        totals = []
        for run in zip(*self._changes, strict=True):
            blocks = zip(*(values.split(BLOCK) for values in run), strict=True)
            kept = (np.sort(np.stack(block), axis=0)[cut : count - cut] for block in blocks)
            sums = [rows.sum(axis=0, dtype=np.float64) for rows in kept]
            totals.append(torch.from_numpy(np.concatenate(sums)))
        return moved(self._model, totals, [count - 2 * cut] * len(totals))
