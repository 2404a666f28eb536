"""Record-level differential privacy for the means."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedmix_client.means.averaging import average_groups
from fedmix_common.data.records import Means, Records, Subset
from fedmix_common.data.schema import DataSchema


def gaussian_sigma(epsilon: float, delta: float) -> float:
    """The least noise that gives (epsilon, delta) at sensitivity 1 (Balle and Wang, 2018)."""

    def log_cdf(value: float) -> float:
        return float(torch.special.log_ndtr(torch.tensor(value, dtype=torch.float64)))

    def delta_at(sigma: float) -> float:
        shift, spread = 1 / (2 * sigma), epsilon * sigma
        rest = min(0.0, epsilon + log_cdf(-shift - spread))  # above 0 only by rounding
        return math.exp(log_cdf(shift - spread)) - math.exp(rest)

    low, high = 1e-9, 1e15
    while high > low * (1 + 1e-10):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if delta_at(middle) > delta else (low, middle)
    return high


def private_means(
    subset: Subset,
    groups: list[Tensor],
    schema: DataSchema,
    epsilon: float,
    delta: float,
    rng: np.random.Generator,
) -> Means:
    """Noisy means of disjoint groups that were drawn without looking at the records.

    Inputs are clipped to the schema's bounds and scaled to [0, 1]. Replacing one of M records
    with d values then moves its mean input and mean label together by at most sqrt(d + 2) / M.
    A label that is a number is clipped and scaled likewise, and adds 1 in place of 2.
    """
    shape = (-1, *[1] * (len(schema.input_shape) - 1))
    low, high = (ends.view(shape) for ends in torch.tensor(schema.limits(), dtype=torch.float64).T)
    unscaled = schema.model_copy(update={"mean": (0.0,), "std": (1.0,)})
    least, span = 0.0, 1.0
    if schema.target and schema.target_bounds:
        least, most = ((end - schema.target[0]) / schema.target[1] for end in schema.target_bounds)
        span = most - least
        y = ((subset.records.y.double() - least) / span).clamp(0, 1)
        subset = Subset(Records(subset.records.x, y), subset.rows)
    exact = average_groups(
        subset, groups, unscaled, lambda x: ((x - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
    )
    sensitivity = math.sqrt(math.prod(schema.input_shape) + (1 if schema.target else 2))
    sigmas = gaussian_sigma(epsilon, delta) * sensitivity / np.array([len(g) for g in groups])

    def noisy(means: Tensor) -> Tensor:
        noise = (rng.standard_normal(means.shape).T * sigmas).T
        return means + torch.from_numpy(noise)

    x = schema.standardise(low + noisy(exact.x) * (high - low))
    return Means(x, (least + noisy(exact.y) * span).float())


def private_names(
    counts: Mapping[str, int], floor: int, epsilon: float, delta: float, rng: np.random.Generator
) -> list[str]:
    """The names whose noisy count is so far above the floor that no one record decided it.

    Replacing a record changes two counts by one. Laplace noise hides that, and a count that has
    just reached the floor passes the threshold with probability delta / 2.
    """
    scale = 2 / epsilon
    threshold = floor + scale * math.log(1 / delta)
    noisy = {name: count + rng.laplace(scale=scale) for name, count in counts.items()}
    return [name for name, count in counts.items() if count >= floor and noisy[name] >= threshold]
