"""An update as its checked difference from the global model, and the way back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.codec import runs
from fedmix_common.tensors.flat import FlatTensors, Layout

BLOCK = 2**16  # values handled at a time, so that temporaries stay in the CPU's cache


@dataclass(frozen=True)
class Change:
    """One dtype's run of values. Integers and booleans are int64, and the rest floating-point."""

    values: Tensor
    largest: float  # magnitude


def changes_from(base: FlatTensors, update: FlatTensors) -> list[Change]:
    """Subtract `base` from `update`, whose buffer is used up. Refuses NaN and infinity."""
    return changes_between(base.layout, runs(base), runs(update))


def changes_between(
    layout: Layout, base: Sequence[Tensor], update: Sequence[Tensor]
) -> list[Change]:
    """The same for each dtype's flat run of values, on any device."""
    changes, offset = [], 0
    for old, new in zip(base, update, strict=True):
        if old.is_floating_point():
            values = new.to(torch.promote_types(old.dtype, torch.float32)).sub_(old)
        else:
            values = (new.view(torch.uint8) != 0 if new.dtype == torch.bool else new).long()
            values = values - old.long()
        largest = magnitude(values)
        if not math.isfinite(largest):
            # A model may hold infinite constants, such as an attention mask. They stay as they are.
            largest = magnitude(values.masked_fill_(~old.isfinite(), 0))
        if not math.isfinite(largest):
            position = offset + int((~values.isfinite()).byte().argmax())
            raise DivergedError(f"{_name_at(layout, position)!r} holds NaN or infinity")
        changes.append(Change(values, largest))
        offset += len(values)
    return changes


def moved(base: FlatTensors, totals: Sequence[Tensor], divisors: Sequence[float]) -> FlatTensors:
    """A new bundle: `base` plus each run's total over its divisor."""
    result = FlatTensors.empty(base.layout)
    for old, new, total, divisor in zip(runs(base), runs(result), totals, divisors, strict=True):
        for start in range(0, len(old), BLOCK):
            block = slice(start, start + BLOCK)
            step = total[block].double() / divisor
            if old.is_floating_point():
                new[block] = step.add_(old[block])
            else:  # large integers do not survive float64
                new[block] = step.round_().long() + old[block].long()
    return result


def magnitude(values: Tensor) -> float:
    lowest, highest = torch.stack(values.aminmax()).tolist()
    return max(-float(lowest), float(highest))  # both are NaN if any value is


def _name_at(layout: Layout, position: int) -> str:
    for spec in layout:
        if position < spec.values:
            return spec.name
        position -= spec.values
    raise IndexError(position)
