"""Class centres with so much noise that they do not tell who took part."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedmix_client.means.centres import Centres
from fedmix_client.means.privacy import gaussian_sigma
from fedmix_common.data.class_sums import noisy_shape, shrunk
from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema

# In units of the most that one record adds. With it, no test tells a sum with a record from
# the same sum without it at an AUC above Phi(1 / (3 sqrt(2))), which is 0.593.
NOISE = 3.0
_COUNT_WEIGHT = 0.5  # beside a record's clipped values, which weigh 1
_VALUES_A_BATCH = 2**20


def noisy_centres(
    subset: Subset,
    scales: DataSchema,
    floor: int,
    rng: np.random.Generator,
    budget: tuple[float, float] | None = None,
) -> Centres:
    """Records are standardised by `scales` and clipped. Those of class -1 are left out.

    Under a `budget` of (epsilon, delta), counts get noise too. Replacing a record then moves the
    sums, and the counts times the clip, by at most twice the clip.
    """
    sums, counts, clip = _clipped_sums(subset, scales)
    noise = max(NOISE, 2 * gaussian_sigma(*budget)) if budget else NOISE
    sums += noise * clip * torch.from_numpy(rng.standard_normal(tuple(sums.shape)))
    if budget:
        counts += noise * torch.from_numpy(rng.standard_normal(len(counts)))
    return _centres(sums, counts, noise * clip, scales, floor, len(subset))


def budgeted_centres(
    subset: Subset,
    scales: DataSchema,
    floor: int,
    noise: float,
    release: Callable[[np.ndarray], np.ndarray],
) -> Centres:
    """For a whole run's budget. `release` adds `noise` to values that a record moves by 1."""
    sums, counts, clip = _clipped_sums(subset, scales)
    reach = math.hypot(1, _COUNT_WEIGHT)
    exact = torch.cat([sums / clip, _COUNT_WEIGHT * counts[:, None]], 1) / reach
    noisy = reach * torch.from_numpy(release(exact.numpy()))
    sums, counts = clip * noisy[:, :-1], noisy[:, -1] / _COUNT_WEIGHT
    counts[counts < 3 * noise * reach / _COUNT_WEIGHT] = 0  # or noise would make up classes
    return _centres(sums, counts, noise * reach * clip, scales, floor, math.inf)


def _clipped_sums(subset: Subset, scales: DataSchema) -> tuple[Tensor, Tensor, float]:
    """Each class's sum and count, and the clip."""
    shape, classes = noisy_shape(scales), 1 if scales.target else len(scales.classes)
    clip = math.sqrt((len(scales.columns) or math.prod(shape)) + bool(scales.target))
    sums = torch.zeros(classes, math.prod(shape) + 1, dtype=torch.float64)
    counts = torch.zeros(classes, dtype=torch.float64)
    for values, owners in _standardised(subset, scales):
        values *= (clip / values.norm(dim=1, keepdim=True).clamp_min(1e-9)).clamp_max(1)
        sums.index_add_(0, owners, values)
        counts += owners.bincount(minlength=classes)
    return sums, counts, clip


def _centres(
    sums: Tensor, counts: Tensor, noise: float, scales: DataSchema, floor: int, most: float
) -> Centres:
    kept, shape = (counts >= floor).nonzero()[:, 0], noisy_shape(scales)
    means = (sums[kept] / counts[kept, None]).float()
    x = means[:, :-1].reshape(len(kept), *shape)
    if scales.kind != "text":
        by_channel = (-1, *[1] * (len(shape) - 1))
        mean, std = (torch.tensor(each).view(by_channel) for each in (scales.mean, scales.std))
        x = mean + std * x
    label_mean, label_std = scales.target or (0.0, 0.0)
    return Centres(
        classes=kept,
        counts=counts[kept].clamp_max(most).long() // floor * floor,
        x=x,
        y=label_mean + label_std * means[:, -1],
        noise=torch.full((len(kept),), noise),
        signed=x[:0],
        signed_of=kept[:0],
    )


def _standardised(subset: Subset, scales: DataSchema) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of each record's values, with a regression's label last, and of its class."""
    shape, size = noisy_shape(scales), max(1, _VALUES_A_BATCH // math.prod(scales.input_shape))
    for rows in subset.rows.sort().values.split(size):
        records = subset.records.take(rows)
        if scales.kind == "text":
            x = torch.zeros(len(rows), 0)
        else:  # an empty cell, or a column that has no scale, counts as the mean
            x = shrunk(scales.standardise(records.x).nan_to_num(0, 0, 0), shape).flatten(1)
        zeros = torch.zeros(len(rows), dtype=torch.int64)
        label, owners = (records.y, zeros) if scales.target else (zeros, records.y)
        values = torch.cat([x.double(), label[:, None].double().nan_to_num(0, 0, 0)], 1)
        yield values[owners >= 0], owners[owners >= 0]
