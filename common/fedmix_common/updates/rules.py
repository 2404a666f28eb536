"""How a round's updates become one model."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import FlatTensors, Layout, specs_by_run
from fedmix_common.updates.change import BLOCK, Change, magnitude, moved
from fedmix_common.updates.exact_sum import ExactSum

_LARGEST_CHANGE = 2.0**40  # so that no sum or square of changes overflows


def can_presum(experiment: Experiment) -> bool:
    """Whether a worker may add up its clients. Some options need each update, or a small one."""
    options = experiment.aggregate
    return options.rule == "mean" and not (options.clip or options.compress or options.scaffold)


def most_weight(experiment: Experiment, records: Mapping[str, int]) -> float:
    """The most records that count. No defence would hold if a site could outweigh the rest."""
    if experiment.aggregate.rule != "mean":
        return 1
    is_capped = experiment.aggregate.clip and experiment.is_sites_run and records
    return 10 * median_low(records.values()) if is_capped else math.inf


def make_rule(experiment: Experiment, base: FlatTensors) -> "GridSum | TrimmedMean":
    match experiment.aggregate.rule:
        case "mean":
            return ExactSum(base, experiment.clients_per_round)
        case "median":
            return TrimmedMean(base, 0.5)
        case "trimmed":
            return TrimmedMean(base, experiment.aggregate.trim)


def clipped(
    changes: Sequence[Change], most: float, layout: Layout, parameters: Collection[str]
) -> list[Change]:
    """Scale the parameters' change down, in place, to an L2 norm of at most `most`.

    Buffers get the same bound apart, or BatchNorm's statistics would use it all up.
    """
    _check_range(changes)
    buffers = [
        values
        for run, change in zip(specs_by_run(layout), changes, strict=True)
        for spec, values in zip(run, change.values.split([s.values for s in run]), strict=True)
        if spec.name not in parameters
    ]
    set_aside = [values.clone() for values in buffers]
    for values in buffers:
        values.zero_()
    _shorten([change.values for change in changes], most)
    _shorten(set_aside, most)
    for values, shortened in zip(buffers, set_aside, strict=True):
        values.copy_(shortened)
    return [Change(change.values, magnitude(change.values)) for change in changes]


def _shorten(parts: Sequence[Tensor], most: float) -> None:
    floats = [values for values in parts if values.is_floating_point()]
    # numpy's sum gives the same bits on any number of threads, and torch's does not.
    blocks = (block.double().numpy() for values in floats for block in values.split(BLOCK))
    norm = math.sqrt(math.fsum(np.square(block).sum() for block in blocks))
    for values in floats:
        values.mul_(most / max(norm, most))


class TrimmedMean:
    """Each weight's mean without its extremes. Trimming half leaves the median.

    Updates count equally, since a site's own word on its records would let it outvote the rest.
    """

    def __init__(self, base: FlatTensors, trim: float) -> None:
        self._base = base
        self._trim = trim
        self._updates: list[Sequence[Change]] = []

    def add(self, changes: Sequence[Change], records: int) -> None:
        _check_range(changes)
        self._updates.append(changes)

    def result(self) -> FlatTensors:
        count = len(self._updates)
        cut = min(math.ceil(round(self._trim * count, 9)), (count - 1) // 2)
        totals = []
        for run in zip(*self._updates, strict=True):
            blocks = zip(*(change.values.split(BLOCK) for change in run), strict=True)
            kept = (np.sort(np.stack(block), axis=0)[cut : count - cut] for block in blocks)
            sums = [rows.sum(axis=0, dtype=np.float64) for rows in kept]
            totals.append(torch.from_numpy(np.concatenate(sums)))
        return moved(self._base, totals, [count - 2 * cut] * len(totals))


def _check_range(changes: Sequence[Change]) -> None:
    if (largest := max(change.largest for change in changes)) > _LARGEST_CHANGE:
        raise DivergedError(f"a weight moved by {largest:.3g}, too far to sum")
