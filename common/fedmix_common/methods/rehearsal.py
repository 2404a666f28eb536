"""Means as extra records in every batch, so that a client keeps the classes that it lacks."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedmix_common.devices import to_device
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import ClientContext

_MEANS_A_ROUND = 400
_SHARE_OF_A_BATCH = 0.4


@dataclass(frozen=True)
class Rehearsal:
    weight: float
    group_size: int  # the records behind each mean

    def draw_means(self, client: ClientContext) -> "DrawnMeans":
        pool, device, rng = client.pool, client.class_counts.device, client.random("rehearsal")
        assert pool
        picks = torch.from_numpy(rng.permutation(len(pool))[:_MEANS_A_ROUND])
        x, y = to_device(pool.x[picks], device), to_device(pool.y[picks], device)
        # Averaging shrank the spread around the classes' centres by the root of the group's size.
        # Without that spread, a model tells means from records and learns nothing from them.
        fit = to_device(torch.linalg.pinv(pool.y[picks]), device)
        centres = (y @ (fit @ x.flatten(1))).view_as(x)
        return DrawnMeans(centres + self.group_size**0.5 * (x - centres), y, self.weight, rng)


@dataclass(frozen=True)
class DrawnMeans:
    x: Tensor
    y: Tensor
    weight: float
    rng: np.random.Generator

    def extend(self, block: Block) -> tuple[Block, Tensor, Tensor]:
        """The block with means after each batch, each row's weight, and that with 0 for a mean."""
        extra = max(1, round(_SHARE_OF_A_BATCH * block.full_size))
        means = len(block.x) + self.rng.integers(len(self.y), size=(len(block.sizes), extra))
        rows, weights, start = [], [], 0
        for size, picks in zip(block.sizes, means, strict=True):
            rows += [np.arange(start, start + size), picks]
            weights += [((size + extra) / size,) * 2] * size
            weights += [(self.weight * (size + extra) / extra, 0.0)] * extra
            start += size
        order = to_device(torch.from_numpy(np.concatenate(rows)), self.x.device)
        both = to_device(torch.from_numpy(np.array(weights, np.float32)), self.x.device)
        extended = replace(
            block,
            x=torch.cat([block.x, self.x])[order],
            y=torch.cat([block.y, self.y])[order],
            sizes=[size + extra for size in block.sizes],
            full_size=block.full_size + extra,
        )
        return extended, both[:, :1], both[:, 1:]
