"""The weighted mean of updates, summed as integers so that order and grouping change no bit."""

from collections.abc import Sequence

import torch

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.codec import runs
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec, values_in
from fedmix_common.updates.change import BLOCK, Change, magnitude, moved

_STEPS_A_UNIT = 2**24  # for floating-point values; integers are summed as they are
_CAPACITY = 2**62


def sum_layout(model: Layout) -> Layout:
    return (Spec("sum", "int64", (values_in(model),)),)


class ExactSum:
    """The sum of each update's change times its records, for up to `cohort` updates.

    Each update may fill only its own part of the range, so that whether it is refused does not
    depend on what came before it.
    """

    def __init__(self, base: FlatTensors, cohort: int, device: torch.device | None = None) -> None:
        self.records = 0
        self._base = base
        self._room = _CAPACITY / cohort
        self._sum = torch.zeros(sum_layout(base.layout)[0].shape, dtype=torch.int64, device=device)
        self._block = BLOCK if self._sum.is_cpu else len(self._sum)
        base_runs = runs(base)
        self._totals = self._sum.split([len(run) for run in base_runs])
        self._scales = [_STEPS_A_UNIT if run.is_floating_point() else 1 for run in base_runs]

    @property
    def flat(self) -> FlatTensors:
        return FlatTensors(sum_layout(self._base.layout), self._sum.cpu().view(torch.uint8).numpy())

    def add(self, changes: Sequence[Change], records: int) -> None:
        """Fold in one update, whose values are used up."""
        for change, scale in zip(changes, self._scales, strict=True):
            if change.largest * scale * records > self._room:
                raise DivergedError(f"a weight moved by {change.largest:.3g}, too far to sum")
        for change, scale, total in zip(changes, self._scales, self._totals, strict=True):
            blocks = change.values.split(self._block), total.split(self._block)
            for values, part in zip(*blocks, strict=True):
                part.add_(values.mul_(scale * records).round_().to(torch.int64))
        self.records += records

    def merge(self, partial: FlatTensors, records: int, clients: int) -> None:
        """Fold in what a worker summed for several clients."""
        (values,) = runs(partial)
        if magnitude(values) > self._room * clients * (1 + 2**-20):  # allows for float32 rounding
            raise DivergedError("a weight moved too far to sum")
        self._sum.add_(values)
        self.records += records

    def result(self) -> FlatTensors:
        return moved(self._base, self._totals, [scale * self.records for scale in self._scales])
