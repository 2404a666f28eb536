"""A client's records, shuffled and made ready for the model, many batches at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.devices import to_device
from fedmix_common.experiment.learning import Train
from fedmix_common.methods.blocks import Block
from fedmix_common.tasks import task_of

_VALUES_A_BLOCK = 2**20


@dataclass
class LocalBatches:
    blocks: Callable[[], Iterator[Block]]
    count: int
    between: Callable[[], None]
    full_size: int = 0  # of the batches that are coming now

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]:
        for block in self.blocks():
            self.full_size = block.full_size
            for batch in block:
                self.between()
                yield batch


@dataclass(frozen=True)
class Reader:
    schema: DataSchema
    device: torch.device
    augment: bool

    @cached_property
    def _is_standard(self) -> bool:
        """As a backbone's features are. Scaling them by 1 would be much of a head's step."""
        schema = self.schema
        is_unscaled = (set(schema.mean), set(schema.std)) == ({0}, {1}) and not schema.clip
        return is_unscaled and schema.kind != "text"  # whose tokens stay whole numbers

    def __call__(
        self, subset: Subset, positions: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The model's inputs and the targets, on the device."""
        records, rows = subset.records, subset.rows[positions]
        stored = records.x.index_select(0, to_device(rows, records.x.device))
        x = to_device(stored, self.device)
        x = x.float() if self._is_standard else self.schema.standardise(x)
        x = crop_and_flip(x, rng) if self.augment else x
        return x.contiguous(), to_device(records.y[rows], self.device)


def batch_sizes(records: int, batch_size: int, fewest: int) -> list[int]:
    """Of one epoch. A last batch below `fewest` joins the one before."""
    sizes, rest = [batch_size] * (records // batch_size), records % batch_size
    if sizes and rest < fewest:
        return [*sizes[:-1], batch_size + rest]
    return [*sizes, rest]


def count_batches(records: int, train: Train, fewest: int) -> int:
    return train.steps or train.epochs * len(batch_sizes(records, train.batch_size, fewest))


def draw_blocks(
    subset: Subset, train: Train, fewest: int, read: Reader, rng: np.random.Generator, scale: int
) -> Iterator[Block]:
    """Epoch after epoch, until the round has its batches. `scale` enlarges blocks."""
    width = math.prod(read.schema.input_shape) + task_of(read.schema).outputs
    batches_a_block = max(1, scale * _VALUES_A_BLOCK // (train.batch_size * width))
    left = count_batches(len(subset), train, fewest)
    while left:
        order = torch.from_numpy(rng.permutation(len(subset)))
        epoch = batch_sizes(len(subset), train.batch_size, fewest)[:left]
        left -= len(epoch)
        for first in range(0, len(epoch), batches_a_block):
            sizes = epoch[first : first + batches_a_block]
            positions, order = order[: sum(sizes)], order[sum(sizes) :]
            yield Block(*read(subset, positions, rng), sizes, train.batch_size, positions)


def crop_and_flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them."""
    count, _, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    draws = rng.integers([[2 * margin + 1], [2 * margin + 1], [2]], size=(3, count))
    top, left, mirror = to_device(torch.from_numpy(draws), images.device)
    windows = functional.pad(images, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(mirror.bool().view(-1, 1, 1, 1), crops.flip(3), crops)
