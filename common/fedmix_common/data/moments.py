"""Means and standard deviations as whole numbers that sites can add up, at any size of value."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fedmix_common.data.description import Bins, Scale, SiteDescription
from fedmix_common.data.names import key_of
from fedmix_common.data.schema import UNNAMED_LABEL, DataSchema
from fedmix_common.experiment.data import MAX_VALUE

_STEPS = 2**280  # in a unit, so that the square of 1e-30 keeps its digits
_DIGIT_BITS, _DIGITS = 48, 11  # room for a billion squares of 2e30, and for 4,096 sites' carries


class Moments(NamedTuple):
    records: int  # of the sites that measured it
    mean: float
    std: float


def measured(layout: DataSchema) -> list[str]:
    """The names of what has a scale: each numeric column, input or channel, and then the label."""
    if layout.kind == "text":
        return []
    noun = "channel" if layout.kind == "image" else "input"
    names = [column.name for column in layout.columns if column.categories is None]
    if not (layout.columns or layout.backbone):  # a backbone has scales of its own
        names = [f"{noun} {index}" for index in range(layout.input_shape[0])]
    return [*names, layout.label or UNNAMED_LABEL] if layout.target else names


def own_scales(site: SiteDescription, layout: DataSchema) -> list[Scale | None]:
    """For each of `measured(layout)`."""
    scales: list[Scale | None] = []
    if layout.columns:
        scales = [site.columns[place].scale for place in _places(site, layout)]
    elif layout.kind != "text" and not layout.backbone:
        # A grey site's single channel counts for each channel of a colour run.
        axes = range(layout.input_shape[0])
        scales = [site.scales[axis % site.shape[0]] if site.scales else None for axis in axes]
    return [*scales, site.target] if layout.target else scales


def own_bins(site: SiteDescription, layout: DataSchema) -> list[Bins] | None:
    """For each numeric input of a table or a vector."""
    places = _places(site, layout) if layout.columns else layout.numeric_inputs
    return [site.bins[place] for place in places] if site.bins else None


def sums_shape(layout: DataSchema) -> tuple[int, ...]:
    return len(measured(layout)), 3, _DIGITS


def as_sums(records: int, scales: Sequence[Scale | None]) -> np.ndarray:
    """The count, the sum and the sum of squares of each."""
    sums = np.zeros((len(scales), 3, _DIGITS), np.int64)
    for row, scale in zip(sums, scales, strict=True):
        if scale:
            mean, std = map(Fraction, scale)
            row[:] = [_digits(records * each) for each in (Fraction(1), mean, mean**2 + std**2)]
    return sums


def from_sums(sums: np.ndarray) -> list[Moments]:
    """Raises ValueError if no records could have these sums."""
    found = []
    for row in sums.tolist():
        records, total, squares = map(_number, row)
        mean = total / (records or 1)
        variance = squares / (records or 1) - mean**2
        is_count = records >= 0 and records.denominator == 1
        if not is_count or variance < -1e-30 or mean**2 + variance > (4 * MAX_VALUE) ** 2:
            raise ValueError("no records have such sums")
        found.append(Moments(int(records), float(mean), math.sqrt(max(float(variance), 0))))
    return found


def rest_of(total: Moments, records: int, own: Scale) -> Scale | None:
    """The scale of the others' records: the total less a site's own part."""
    if (others := total.records - records) <= 0:
        return None
    shift = (total.mean - own[0]) * records / others
    between = shift * (total.mean - own[0]) * total.records
    variance = (total.records * total.std**2 - records * own[1] ** 2 - between) / others
    rounding = 1e-12 * total.std * max(total.std, abs(total.mean)) * total.records / others
    return total.mean + shift, math.sqrt(variance) if variance > rounding else 0.0


def _places(site: SiteDescription, layout: DataSchema) -> list[int]:
    places = {key_of(column.name): place for place, column in enumerate(site.columns)}
    return [places[key_of(each.name)] for each in layout.columns if each.categories is None]


def _digits(value: Fraction) -> list[int]:
    size, sign = round(abs(value) * _STEPS), -1 if value < 0 else 1
    return [sign * ((size >> place * _DIGIT_BITS) % 2**_DIGIT_BITS) for place in range(_DIGITS)]


def _number(digits: Sequence[int]) -> Fraction:
    return Fraction(sum(digit << place * _DIGIT_BITS for place, digit in enumerate(digits)), _STEPS)
