"""The quantiles of numeric inputs, at which a table model places its ramps."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedmix_common.experiment import Experiment

MAX_INPUTS = 256  # numeric ones; wider data gets no quantiles
MAX_BINS = 64
LEVELS = np.linspace(0, 1, 49)
# A histogram's cells, in standard deviations from the mean: 0.01 wide there, and reaching to 20.
CELLS = 739
_STEPS = 0.01 * (np.arange(CELLS) - CELLS // 2)
_MIDDLES, _EDGES = np.sinh(_STEPS), np.sinh(_STEPS[1:] - 0.005)
_NORMAL = [NormalDist().inv_cdf((index + 0.5) / MAX_BINS) for index in range(MAX_BINS)]


def fits_model_to_data(experiment: Experiment) -> bool:
    """Whether the model may use the schema's `quantiles` and `records`."""
    return experiment.model.follows_data


def exact_quantiles(values: np.ndarray) -> tuple[float, ...]:
    present = values[~np.isnan(values)].astype(np.float64)
    return tuple(np.sort(np.quantile(present, LEVELS)).tolist()) if len(present) else ()


def normal_bins(mean: float, std: float) -> list[float]:
    return [mean + std * score for score in _NORMAL]


def histogram(
    bins: Sequence[float], records: int, mean: float, std: float, rng: np.random.Generator
) -> np.ndarray:
    """Counts of made-up values, as many as the records, drawn from around the means of bins.

    Each bin's whole weight at its mean would tell the sites apart in a sum, by their weights.
    """
    means = (np.array(bins) - mean) / (std or 1.0)
    borders = np.concatenate([means[:1], (means[1:] + means[:-1]) / 2, means[-1:]])
    is_tied = np.convolve(means[1:] == means[:-1], [1, 1]) > 0 if len(means) > 1 else True
    lows, highs = np.where(is_tied, means, [borders[:-1], borders[1:]])[..., None]
    below = np.where(highs > lows, (_EDGES - lows) / np.maximum(highs - lows, 1e-30), lows < _EDGES)
    shares = np.diff(below.clip(0, 1), prepend=0, append=1)
    counts = np.diff(np.linspace(0, records, len(means) + 1).round()).astype(np.int64)
    return np.asarray(rng.multinomial(counts, shares).sum(0))


def quantiles_of(counts: np.ndarray, mean: float, std: float) -> tuple[float, ...]:
    if not counts.any():
        return ()
    cells = np.searchsorted(counts.cumsum(), np.maximum(LEVELS * counts.sum(), 1))
    return tuple((mean + std * _MIDDLES[cells]).tolist())
