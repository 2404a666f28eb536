"""Records made ready for the model, many batches at a time, so that a step only slices them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.devices import to_device

_VALUES_A_BLOCK = 2**20


@dataclass(frozen=True)
class Block:
    positions: Tensor  # in the client's share
    batches: list[slice]  # of `positions`

    def runs(self, longest: int) -> Iterator[tuple[slice, slice]]:
        """Neighbouring batches of one size: which batches they are, and which rows."""
        first = 0
        for _, equal in groupby(self.batches, key=lambda batch: batch.stop - batch.start):
            end = first + len(list(equal))
            for start in range(first, end, longest):
                stop = min(end, start + longest)
                yield (
                    slice(start, stop),
                    slice(self.batches[start].start, self.batches[stop - 1].stop),
                )
            first = end


def batch_edges(count: int, batch_size: int, fewest: int) -> list[int]:
    """A last batch below `fewest` joins the one before."""
    edges = [*range(0, count, batch_size), count]
    if count > batch_size and 0 < count % batch_size < fewest:
        del edges[-2]
    return edges


def epoch_blocks(
    count: int, batch_size: int, width: int, rng: np.random.Generator, fewest: int, scale: int = 1
) -> Iterator[Block]:
    """Shuffle records of `width` values, and cut them into batches. `scale` enlarges blocks."""
    order = torch.from_numpy(rng.permutation(count))
    edges = batch_edges(count, batch_size, fewest)
    batches_a_block = max(1, scale * _VALUES_A_BLOCK // (batch_size * width))
    for first in range(0, len(edges) - 1, batches_a_block):
        own = edges[first : first + batches_a_block + 1]
        batches = [slice(start - own[0], stop - own[0]) for start, stop in pairwise(own)]
        yield Block(order[own[0] : own[-1]], batches)


@dataclass(frozen=True)
class Preparer:
    schema: DataSchema
    device: torch.device
    augment: bool

    def __call__(
        self, share: Subset, positions: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The model's inputs and the one-hot labels, on the device."""
        records, rows = share.records, share.rows[positions]
        stored = records.x[to_device(rows, records.x.device)]
        x = self.schema.standardise(to_device(stored, self.device))
        labels = functional.one_hot(records.y[rows], len(self.schema.classes))
        x = crop_and_flip(x, rng) if self.augment else x
        return x.contiguous(), to_device(labels.float(), self.device)


def crop_and_flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them."""
    count, _, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    draws = rng.integers([[2 * margin + 1], [2 * margin + 1], [2]], size=(3, count))
    top, left, mirror = to_device(torch.from_numpy(draws), images.device)
    windows = functional.pad(images, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(mirror.bool().view(-1, 1, 1, 1), crops.flip(3), crops)
