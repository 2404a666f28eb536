"""Means as extra records in every batch, so that a client keeps the classes that it lacks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedmix_common.data.records import Means
from fedmix_common.devices import to_device
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import ClientContext

_MEANS_A_ROUND = 400
_SHARE_OF_A_BATCH = 0.4
_LEAST_SHORTFALL = 0.1


@dataclass(frozen=True)
class Rehearsal(ABC):
    """Without a record's spread, a model tells means from records and learns nothing from them."""

    weight: float

    @abstractmethod
    def draw_means(self, pool: Means, client: ClientContext) -> "DrawnMeans | None": ...


@dataclass(frozen=True)
class OwnSpread(Rehearsal):
    """The centres of the classes that a client lacks, each plus how one of its records differs."""

    def draw_means(self, pool: Means, client: ClientContext) -> "DrawnMeans | None":
        if pool.shares is None:
            return None
        device, rng = client.class_counts.device, client.random("rehearsal")
        lacking = (pool.shares - pool.y @ client.class_counts.cpu() / client.records).clamp_min(0)
        if (shortfall := float(lacking.sum())) < _LEAST_SHORTFALL:
            return None
        positions = torch.from_numpy(rng.integers(client.records, size=_MEANS_A_ROUND))
        x, y = client.read(client.subsets[client.name], positions, rng)
        own = client.task.encode(y)
        spread = x - (own @ (own.T @ x.flatten(1) / own.sum(0).clamp_min(1)[:, None])).view_as(x)
        picks = draw_by(lacking, _MEANS_A_ROUND, rng)
        x = to_device(pool.x[picks], device) + _disguised(spread, rng)
        return DrawnMeans(x, to_device(pool.y[picks], device), self.weight * shortfall, rng)


@dataclass(frozen=True)
class SignedSpread(Rehearsal):
    """Each class's centre, plus or minus one of its signed sums."""

    def draw_means(self, pool: Means, client: ClientContext) -> "DrawnMeans | None":
        if pool.shares is None or pool.spread is None or pool.spread_of is None:
            return None
        device, rng = client.class_counts.device, client.random("rehearsal")
        chances = pool.shares[pool.spread_of] / pool.spread_of.bincount()[pool.spread_of]
        picks = draw_by(chances, _MEANS_A_ROUND, rng)
        spread, owners = pool.spread[picks], pool.spread_of[picks]
        x = pool.x[owners] + _either(spread, -spread, rng)
        return DrawnMeans(to_device(x, device), to_device(pool.y[owners], device), self.weight, rng)


@dataclass(frozen=True)
class RestoredSpread(Rehearsal):
    """Means of small groups, whose spread averaging has shrunk by the root of their size."""

    group_size: int

    def draw_means(self, pool: Means, client: ClientContext) -> "DrawnMeans":
        device, rng = client.class_counts.device, client.random("rehearsal")
        picks = torch.from_numpy(rng.permutation(len(pool))[:_MEANS_A_ROUND])
        x, y = to_device(pool.x[picks], device), to_device(pool.y[picks], device)
        fit = to_device(torch.linalg.pinv(pool.y[picks]), device)
        centres = (y @ (fit @ x.flatten(1))).view_as(x)
        return DrawnMeans(centres + self.group_size**0.5 * (x - centres), y, self.weight, rng)


def _disguised(spread: Tensor, rng: np.random.Generator) -> Tensor:
    """Near copies of a client's own records, under other labels, only teach it to memorise."""
    if spread.dim() == 4:
        if spread.shape[2] == spread.shape[3]:
            spread = _either(spread, spread.transpose(2, 3), rng)
        spread = _either(spread, spread.flip(2), rng)
    return _either(spread, -spread, rng)


def _either(one: Tensor, other: Tensor, rng: np.random.Generator) -> Tensor:
    heads = to_device(torch.from_numpy(rng.random(len(one)) < 0.5), one.device)
    return torch.where(heads.view(-1, *[1] * (one.dim() - 1)), one, other)


def draw_by(weights: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    chances = weights.double().numpy()
    return torch.from_numpy(rng.choice(len(chances), count, p=chances / chances.sum()))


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
