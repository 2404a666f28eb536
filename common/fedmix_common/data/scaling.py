"""Gives an agreed layout the scales and quantiles of all sites' records together."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedmix_common.data.description import Scale, SiteDescription
from fedmix_common.data.moments import Moments, own_bins, own_scales
from fedmix_common.data.quantiles import (
    CELLS,
    MAX_INPUTS,
    fits_model_to_data,
    histogram,
    normal_bins,
    quantiles_of,
)
from fedmix_common.data.schema import UNNAMED_LABEL, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment

_CLIP = 20.0  # standard deviations; a mistyped 9999 must not make training diverge
_Bounds = tuple[float, float] | None


def histograms_shape(layout: DataSchema, experiment: Experiment) -> tuple[int, int]:
    count = len(layout.numeric_inputs)
    return count if fits_model_to_data(experiment) and count <= MAX_INPUTS else 0, CELLS


def own_histograms(
    site: SiteDescription,
    layout: DataSchema,
    experiment: Experiment,
    totals: Sequence[Moments],
    rng: np.random.Generator,
) -> np.ndarray:
    """A site without bins counts as normal."""
    counts = np.zeros(histograms_shape(layout, experiment), np.int64)
    scales, bins = own_scales(site, layout), own_bins(site, layout)
    for index, row in enumerate(counts):
        scale, total = scales[index], totals[index]
        if means := bins[index] if bins else scale and normal_bins(*scale):
            row[:] = histogram(means, site.records, total.mean, total.std, rng)
    return counts


def scaled(
    layout: DataSchema, experiment: Experiment, totals: Sequence[Moments], histograms: np.ndarray
) -> DataSchema:
    """`totals` are of `measured(layout)`."""
    if layout.kind == "text":
        return layout
    inputs = totals[:-1] if layout.target else totals
    if layout.columns:
        numbers, scales = iter(inputs), []
        for column in layout.columns:
            is_number = column.categories is None
            scales += [
                _scale(next(numbers), column.bounds) if is_number else (0.0, 1.0)
            ] * column.width
    elif layout.backbone:
        scales = [(0.0, 1.0)]
    else:
        is_measured = any(total.records for total in inputs)
        scales = [_scale(total, layout.bounds) for total in (inputs if is_measured else inputs[:1])]
    is_vector = len(layout.input_shape) == 1
    is_tamed = experiment.is_sites_run and is_vector and set(scales) != {(0.0, 1.0)}
    changes: Mapping[str, object] = {
        "mean": tuple(mean for mean, _ in scales),
        "std": tuple(std for _, std in scales),
        "clip": _CLIP if is_tamed else None,
        "target": _target(layout, totals[-1]) if layout.target else None,
        "quantiles": _quantiles(layout, totals, histograms),
    }
    return layout.model_copy(update=changes)


def pooled_scales(schema: DataSchema) -> list[Scale | None]:
    """For each of `measured(schema)`, if it varies and its scale came from records."""
    scales = [*zip(schema.mean, schema.std, strict=False)]
    scales *= schema.input_shape[0] if len(scales) == 1 else 1
    bounds = [schema.bounds] * len(scales)
    if schema.columns or schema.backbone:
        scales = [scales[index] for index in schema.numeric_inputs]
        bounds = [column.bounds for column in schema.columns if column.categories is None]
    if schema.target:
        scales, bounds = [*scales, schema.target], [*bounds, schema.target_bounds]
    return [
        None if scale[1] == 1 or scale == _scale(Moments(0, 0, 0), declared) else scale
        for scale, declared in zip(scales, bounds, strict=True)
    ]


def _target(layout: DataSchema, total: Moments) -> Scale:
    if not total.records and not layout.target_bounds:
        raise InputError(
            "No site has enough records to tell the label's scale. Give the [LOWEST, HIGHEST] of "
            f"{layout.label or UNNAMED_LABEL!r} in data.bounds."
        )
    return _scale(total, layout.target_bounds)


def _scale(total: Moments, bounds: _Bounds) -> Scale:
    if not total.records:
        return ((bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 4) if bounds else (0.0, 1.0)
    # A constant has no spread but rounding error, which must not be magnified.
    return total.mean, total.std if total.std > max(1e-7 * abs(total.mean), 1e-30) else 1.0


def _quantiles(
    layout: DataSchema, totals: Sequence[Moments], histograms: np.ndarray
) -> tuple[tuple[float, ...], ...]:
    found = {
        index: quantiles_of(counts, total.mean, total.std)
        for index, total, counts in zip(layout.numeric_inputs, totals, histograms, strict=False)
    }
    return tuple(found.get(index, ()) for index in range(layout.input_shape[0])) if found else ()
