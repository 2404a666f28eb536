"""The methods. Each is a choice of what to mix a record with, and of the loss on the two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmix_client.engines.batches import Block, Preparer
from fedmix_common.data.records import Means, Subset
from fedmix_common.devices import to_device
from fedmix_common.errors import InputError
from fedmix_common.methods.losses import EXPANSIONS, MixedLoss, mixup
from fedmix_common.methods.mix_point import MixPoint


@dataclass(frozen=True)
class Surroundings:
    """What a method may draw on while one client trains."""

    client: str
    share: Subset
    pool: Means | None
    everyone: Mapping[str, Subset] | None
    expand: str
    cut: MixPoint
    prepare: Preparer
    mean_per_record: bool
    rng: np.random.Generator


@dataclass(frozen=True)
class Mixing:
    # For a block: the foreign inputs, one a batch or one a record, and each record's foreign label.
    draw: Callable[[Block], tuple[Tensor, Tensor]]
    encode: Callable[[Tensor], Tensor]  # takes foreign inputs to the cut
    loss: MixedLoss


def _unmixed(_: Surroundings) -> None:
    """The proximal term belongs to the optimiser, so that it combines with any method."""


def _localmix(around: Surroundings) -> Mixing:
    count = len(around.share)

    def any_other(positions: Tensor) -> Tensor:
        offsets = around.rng.integers(1, max(2, count), len(positions))
        return (positions + torch.from_numpy(offsets)) % count

    return _with_records(around, around.share, any_other)


def _globalmix(around: Surroundings) -> Mixing:
    everyone = around.everyone or {}
    others = [everyone[name] for name in sorted(everyone) if name != around.client]
    if not others:
        raise InputError("globalmix reads other clients' records, and there are none here.")
    foreign = Subset(others[0].records, torch.cat([other.rows for other in others]))

    def any_record(positions: Tensor) -> Tensor:
        return torch.from_numpy(around.rng.integers(len(foreign), size=len(positions)))

    return _with_records(around, foreign, any_record)


def _naivemix(around: Surroundings) -> Mixing | None:
    return _with_means(around, mixup)


def _fedmix(around: Surroundings) -> Mixing | None:
    return _with_means(around, EXPANSIONS[around.expand])


METHODS: dict[str, Callable[[Surroundings], Mixing | None]] = {
    "fedavg": _unmixed,
    "fedprox": _unmixed,
    "localmix": _localmix,
    "globalmix": _globalmix,
    "naivemix": _naivemix,
    "fedmix": _fedmix,
}


def _with_records(around: Surroundings, source: Subset, pick: Callable[[Tensor], Tensor]) -> Mixing:
    def draw(block: Block) -> tuple[Tensor, Tensor]:
        return around.prepare(source, pick(block.positions), around.rng)

    return Mixing(draw, around.cut.encode_records, mixup)


def _with_means(around: Surroundings, loss: MixedLoss) -> Mixing | None:
    pool, device = around.pool, around.prepare.device
    if not pool:
        return None

    def draw(block: Block) -> tuple[Tensor, Tensor]:
        sizes = [batch.stop - batch.start for batch in block.batches]
        count = sum(sizes) if around.mean_per_record else len(sizes)
        picks = torch.from_numpy(around.rng.integers(len(pool), size=count))
        owners = picks if around.mean_per_record else picks.repeat_interleave(torch.tensor(sizes))
        return to_device(pool.x[picks], device), to_device(pool.y[owners], device)

    return Mixing(draw, around.cut.encode_means, loss)
