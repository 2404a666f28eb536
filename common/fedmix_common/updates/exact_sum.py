"""The weighted mean of updates, summed as integers so that order and grouping change no bit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.codec import runs
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec, specs_by_run, values_in
from fedmix_common.updates.change import BLOCK, change_layout, check_range, magnitude, moved

_STEPS_A_UNIT = 2**24  # for floating-point values; integers are summed as they are
_CAPACITY = 2**62


def sum_layout(model: Layout) -> Layout:
    return (Spec("sum", "int64", (values_in(model),)),)


class ExactSum:
    """The sum of each update's change times its weight, for up to `cohort` updates.

    Each update may fill only its own part of the range, so that whether it is refused does not
    depend on what came before it.
    """

    def __init__(self, model: FlatTensors, cohort: int, device: torch.device | None = None) -> None:
        self._model, self._layout = model, change_layout(model.layout)
        self._weight, self._room = 0, _CAPACITY / cohort
        self._sum = torch.zeros(values_in(model.layout), dtype=torch.int64, device=device)
        self._block = BLOCK if self._sum.is_cpu else len(self._sum)
        specs = specs_by_run(self._layout)
        self._totals = self._sum.split_with_sizes([values_in(run) for run in specs])
        self._scales = [_STEPS_A_UNIT if "float" in run[0].dtype else 1 for run in specs]

    def packed(self) -> FlatTensors:
        return FlatTensors(sum_layout(self._layout), self._sum.cpu().numpy().view("uint8"))

    def add(self, change: Sequence[Tensor], weight: int) -> None:
        """Fold in one update, whose values are used up."""
        check_range(change, self._layout, [self._room / (scale * weight) for scale in self._scales])
        for run, scale, total in zip(change, self._scales, self._totals, strict=True):
            for values, part in zip(run.split(self._block), total.split(self._block), strict=True):
                part.add_(values.mul_(scale * weight).round_().to(torch.int64))
        self._weight += weight

    def merge(self, partial: FlatTensors, weight: int, clients: int) -> None:
        """Fold in what a worker summed for several clients."""
        for values in runs(partial):
            if magnitude(values) > self._room * clients * (1 + 2**-20):  # for float32's rounding
                raise DivergedError("a weight moved too far to sum")
            self._sum.add_(values)
        self._weight += weight

    def result(self) -> FlatTensors:
        return moved(self._model, self._totals, [scale * self._weight for scale in self._scales])
