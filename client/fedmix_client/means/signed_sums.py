"""Exact class centres, with sums under random signs that vary as the class's records do."""

import math

import numpy as np
import torch

from fedmix_client.means.centres import Centres
from fedmix_common.data.class_sums import most_rows
from fedmix_common.data.files.describing import tamed_blocks
from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema


def signed_sums(
    subset: Subset,
    layout: DataSchema,
    floor: int,
    rng: np.random.Generator,
    most: int | None = None,
) -> Centres:
    """Of each class with `floor` records for each sign. Those of class -1 are left out."""
    labels, shape = subset.records.y[subset.rows], layout.input_shape
    classes, counts, centres, sums = [], [], [], []
    for label in labels[labels >= 0].unique().tolist():
        positions = rng.permutation(np.flatnonzero(labels.numpy() == label))
        count = len(positions) // math.lcm(2, floor) * math.lcm(2, floor)
        if count < 2 * floor:
            continue
        rows = min(count // floor, most or most_rows(layout))
        signs = rng.permuted(np.tile(np.arange(count) % 2 * 2.0 - 1, (rows, 1)), axis=1)
        x = subset.take(torch.from_numpy(positions)).x.flatten(1).numpy()
        centre, signed = _of_one_class(x, signs, floor)
        classes.append(label)
        counts.append(count)
        centres.append(centre[None])
        sums.append(signed)
    none = np.zeros((0, math.prod(shape)), np.float32)
    return Centres(
        classes=torch.tensor(classes, dtype=torch.int64),
        counts=torch.tensor(counts, dtype=torch.int64),
        x=torch.from_numpy(np.concatenate([none, *centres])).view(-1, *shape),
        y=torch.zeros(len(classes)),
        noise=torch.zeros(len(classes)),
        signed=torch.from_numpy(np.concatenate([none, *sums])).view(-1, *shape),
        signed_of=torch.repeat_interleave(torch.tensor([*map(len, sums)], dtype=torch.int64)),
    )


def _of_one_class(x: Array, signs: Array, floor: int) -> tuple[Array, Array]:
    """The first records get the signs. The centre is of all, or statistics would show the rest."""
    centre = np.zeros(x.shape[1], np.float32)
    signed = np.zeros((len(signs), x.shape[1]), np.float32)
    for columns, block in tamed_blocks(x, np.arange(len(x)), floor):
        filled = np.count_nonzero(~np.isnan(block), axis=0)
        means = np.nansum(block, axis=0) / np.maximum(filled, 1)
        used = block[: signs.shape[1]]
        sums = signs @ np.nan_to_num(used - means)
        if floor > 1:
            varies, usual = _variation(used, floor)
            means, sums = np.where(varies, means, usual), sums * varies
        centre[columns], signed[:, columns] = means, sums
    return centre, signed


def _variation(block: Array, floor: int) -> tuple[Array, Array]:
    """Whether `floor` values differ from a column's median, and that median if as many have it.

    Where only a few differ, the sums would show their values and their signs.
    """
    filled = np.count_nonzero(~np.isnan(block), axis=0)
    median = np.take_along_axis(np.sort(block, axis=0), filled[None] // 2, 0)[0]
    alike = np.count_nonzero(block == median, axis=0)
    return filled - alike >= floor, np.where(alike >= floor, median, np.nan)
