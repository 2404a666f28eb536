"""The quantiles of numeric inputs, at which a table model places its ramps."""

from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np

from fedmix_common.experiment import Experiment

MAX_INPUTS = 256  # numeric ones; wider data gets no quantiles
MAX_BINS = 64
LEVELS = np.linspace(0, 1, 49)
_NORMAL = [NormalDist().inv_cdf((index + 0.5) / MAX_BINS) for index in range(MAX_BINS)]


def fits_model_to_data(experiment: Experiment) -> bool:
    """Whether the model may use the schema's `quantiles` and `records`."""
    return experiment.model.follows_data


def exact_quantiles(values: np.ndarray) -> tuple[float, ...]:
    present = values[~np.isnan(values)].astype(np.float64)
    return tuple(np.sort(np.quantile(present, LEVELS)).tolist()) if len(present) else ()


def normal_bins(mean: float, std: float) -> list[float]:
    return [mean + std * score for score in _NORMAL]


def pooled_quantiles(parts: Iterable[tuple[int, Sequence[float]]]) -> tuple[float, ...]:
    """From each site's count of records, and the means of its bins of equally many records."""
    points = sorted((mean, records / len(bins)) for records, bins in parts for mean in bins)
    if not points:
        return ()
    means, weights = np.array(points).T
    middles = (weights.cumsum() - weights / 2) / weights.sum()
    return tuple(np.sort(np.interp(LEVELS, middles, means)).tolist())  # sorted against rounding
