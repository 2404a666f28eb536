"""Learns the scales and quantiles of a run under a budget, from masked sums of noisy histograms."""

import logging
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from fedmix_common.data.histograms import (
    MAGNITUDES,
    Estimate,
    HistogramRequest,
    cells_for,
    known_bounds,
    refinements,
)
from fedmix_common.data.moments import Moments, measured
from fedmix_common.data.names import listed
from fedmix_common.data.quantiles import LEVELS
from fedmix_common.data.scaling import histograms_shape, scaled
from fedmix_common.data.schema import UNNAMED_LABEL, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.data import MAX_VALUE

log = logging.getLogger("fedmix")
AddUp = Callable[[HistogramRequest], Awaitable[tuple[np.ndarray, float]]]  # counts and their noise

_FIRST_CELLS = 16
_ADVICE = (
    "Give their [LOWEST, HIGHEST] in data.bounds, or their values in data.categories, or raise "
    "the budget."
)


async def noisy_schema(
    layout: DataSchema, records: int, experiment: Experiment, add_up: AddUp
) -> DataSchema:
    found = [Estimate.between(*own) if own else None for own in known_bounds(layout)]

    async def count(edges: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
        rows = tuple(tuple(row.tolist()) for row in edges)
        return await add_up(HistogramRequest(layout=layout, edges=rows))

    cells = _FIRST_CELLS
    if not all(found):
        counts, noise = await count([MAGNITUDES] * len(found))
        pairs = zip(found, counts, strict=True)
        found = [own or Estimate.of_magnitudes(row, noise) for own, row in pairs]
        cells = cells_for(records, noise)
    for _ in range(refinements(layout) if any(found) else 0):
        counts, noise = await count([(own or Estimate.between(0, 1)).edges(cells) for own in found])
        found = [own and own.refined(row, noise) for own, row in zip(found, counts, strict=True)]
        cells = cells_for(records, noise)
    return _scaled(layout, records, experiment, found)


def _scaled(
    layout: DataSchema, records: int, experiment: Experiment, found: list[Estimate | None]
) -> DataSchema:
    inputs, label = (found[:-1], found[-1:]) if layout.target else (found, [])
    if not all(label):
        raise InputError(
            "The budget's noise hides the label's scale. Give the [LOWEST, HIGHEST] of "
            f"{layout.label or UNNAMED_LABEL!r} in data.bounds."
        )
    names = measured(layout)[: -1 if layout.target else None]
    inputs *= len(names) // max(1, len(inputs))
    if hidden := [name for name, own in zip(names, inputs, strict=True) if not own]:
        if len(hidden) == (len(layout.columns) or len(names)):
            raise InputError(f"The budget's noise hides the values of all inputs. {_ADVICE}")
        log.warning(
            "The model does without %s, whose values the budget's noise hides. %s",
            *(listed(hidden), _ADVICE),
        )
    if layout.columns:
        columns = tuple(column for column in layout.columns if column.name not in hidden)
        shape = (sum(column.width for column in columns),)
        layout = layout.model_copy(update={"columns": columns, "input_shape": shape})
        inputs = [own for own in inputs if own]
    # An array keeps its shape, so there a hidden input is scaled to nothing.
    totals = [own.moments(records) if own else Moments(1, 0.0, MAX_VALUE) for own in inputs + label]
    schema = scaled(layout, experiment, totals, np.zeros(0))
    if not histograms_shape(layout, experiment)[0]:
        return schema
    quantiles: list[tuple[float, ...]] = [()] * layout.input_shape[0]
    for index, own in zip(layout.numeric_inputs, inputs, strict=True):
        quantiles[index] = tuple(np.sort(own.quantiles(LEVELS)).tolist()) if own else ()
    return schema.model_copy(update={"quantiles": tuple(quantiles)})
