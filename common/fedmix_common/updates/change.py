"""An update as its difference from the round's model, and the way back."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.codec import pack, runs, runs_of, unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, arrange, specs_by_run

BLOCK = 2**16  # values handled at a time, so that temporaries stay in the CPU's cache


@lru_cache(maxsize=8)
def change_layout(model: Layout) -> Layout:
    """The model's, in types that hold a difference. For most models it is the same."""

    def wide(dtype: str) -> str:
        return dtype if dtype == "float64" else "float32" if "float" in dtype else "int64"

    return arrange(spec._replace(dtype=wide(spec.dtype)) for spec in model)


def converted(flat: FlatTensors, layout: Layout) -> FlatTensors:
    return flat if flat.layout == layout else pack(unpack(flat), layout)


def find_constants(model: FlatTensors) -> list[Tensor | None]:
    """Where each run is infinite, as an attention mask is. Those values stay as they are."""
    wide = converted(model, change_layout(model.layout))
    return [None if math.isfinite(run.sum()) else ~run.isfinite() for run in runs(wide)]


class Start:
    """The weights that a round's clients start from."""

    def __init__(
        self,
        model: FlatTensors,
        device: torch.device | None = None,
        constants: list[Tensor | None] | None = None,
    ) -> None:
        self.layout = change_layout(model.layout)
        self._constants = constants or find_constants(model)
        self._runs = [run.to(device) for run in runs(converted(model, self.layout))]

    def change_to(self, trained: Mapping[str, Tensor]) -> FlatTensors:
        change = pack(trained, self.layout)
        self._subtract(runs(change))
        return change

    def runs_to(self, trained: Mapping[str, Tensor]) -> list[Tensor]:
        """The same as one run of values for each type, which stay on the device."""
        return self._subtract(runs_of(trained, self.layout))

    def _subtract(self, trained: list[Tensor]) -> list[Tensor]:
        for new, old, constants in zip(trained, self._runs, self._constants, strict=True):
            new.sub_(old)
            if constants is not None:
                new.masked_fill_(constants.to(new.device), 0)
        return trained


def moved(model: FlatTensors, totals: Sequence[Tensor], divisors: Sequence[float]) -> FlatTensors:
    """New weights: the model's, plus each run's total over its divisor."""
    start = converted(model, change_layout(model.layout))
    result = FlatTensors.empty(start.layout)
    for old, new, total, divisor in zip(runs(start), runs(result), totals, divisors, strict=True):
        for first in range(0, len(old), BLOCK):
            block = slice(first, first + BLOCK)
            step = total[block].double() / divisor
            if old.is_floating_point():
                new[block] = step.add_(old[block])
            else:  # large integers do not survive float64
                new[block] = step.round_().long() + old[block]
    return converted(result, model.layout)


def check_range(change: Sequence[Tensor], layout: Layout, most: Sequence[float]) -> None:
    """Refuse NaN, infinity, and any value past its run's limit."""
    for run, specs, limit in zip(change, specs_by_run(layout), most, strict=False):
        if not math.isfinite(largest := magnitude(run)):
            parts = zip(specs, run.split([spec.values for spec in specs]), strict=True)
            name = next(spec.name for spec, values in parts if not values.isfinite().all())
            raise DivergedError(f"{name!r} holds NaN or infinity")
        if largest > limit:
            raise DivergedError(f"a weight moved by {largest:.3g}, too far to sum")


def magnitude(values: Tensor) -> float:
    lowest, highest = torch.stack(values.aminmax()).tolist()
    return max(-float(lowest), float(highest))  # both are NaN if any value is
