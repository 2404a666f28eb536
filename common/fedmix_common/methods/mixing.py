"""The methods that mix each record with a partner: another record, or a mean."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from fedmix_common.data.records import Subset
from fedmix_common.devices import to_device
from fedmix_common.errors import InputError
from fedmix_common.methods.base import Method, replayable
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import ClientContext
from fedmix_common.methods.losses import EXPANSIONS, MixedLoss, mixup
from fedmix_common.methods.rehearsal import Rehearsal, draw_by
from fedmix_common.methods.targets import Targets, mixed_targets
from fedmix_common.models.layers import batch_norms
from fedmix_common.models.mix_point import mix_point_of
from fedmix_common.models.outputs import as_logits, widen
from fedmix_common.tangent import Lineariser

# For a block: the partners' inputs, one a batch or one a record, and their targets, one a record.
Draw = Callable[[Block], tuple[Tensor, Tensor]]
_SMOOTHING = 0.01  # the share of a class that a client lacks


@dataclass
class Mixing(Method):
    """With no partners, this is FedAvg with logit adjustment."""

    lam: float = 0.0
    layer: str | None = None
    logit_adjust: bool = False
    rehearsal: Rehearsal | None = None
    mixes_means: ClassVar[bool] = False

    def partners(self, model: nn.Module, client: ClientContext) -> Draw | None:
        return None

    def mixed_loss(self) -> MixedLoss:
        return mixup

    @replayable
    def loss(self, model: nn.Module, x: Tensor, y: Targets, client: ClientContext) -> Tensor:
        if y.partner is None:
            return y.loss(client.task, widen(as_logits(model(x))))
        if len(x) not in client.cache:  # a model may do other things with a smaller batch
            client.cache[len(x)] = Lineariser(mix_point_of(model, self.layer, x))
        net: Lineariser = client.cache[len(x)]
        encode = net.mix_point.encode_means if self.mixes_means else net.mix_point.encode_records
        return self.mixed_loss()(net, x, encode(y.partner), y, self.lam, client.task)

    def prepare_blocks(
        self, model: nn.Module, blocks: Iterator[Block], client: ClientContext
    ) -> Iterator[Block]:
        task, pool = client.task, client.pool
        means = self.rehearsal.draw_means(pool, client) if self.rehearsal and pool else None
        draw = self.partners(model, client) if self.lam else None
        for block in blocks:
            block = replace(block, y=task.encode(block.y))
            if means:
                block, weights, own_weights = means.extend(block)
            y = Targets(block.y, block.y)
            if draw:
                y = mixed_targets(task, block.y, *draw(block), self.lam)
            if self.logit_adjust and (client.pool or not self.mixes_means):
                own_part = ((1 - self.lam) * y.own).minimum(y.total) if draw else y.own
                y = y._replace(log_prior=_log_prior(client).expand_as(y.own), own_part=own_part)
            if means:
                weighted = None if y.own_part is None else y.own_part * own_weights
                y = y._replace(total=y.total * weights, own_part=weighted)
            yield replace(block, y=y)


class LocalMix(Mixing):
    def partners(self, model: nn.Module, client: ClientContext) -> Draw:
        rng, count = client.random("mixing"), client.records

        def any_other(block: Block) -> tuple[Tensor, Tensor]:
            offsets = torch.from_numpy(rng.integers(1, max(2, count), len(block.x)))
            x, y = client.read(
                client.subsets[client.name], (block.positions + offsets) % count, rng
            )
            return x, client.task.encode(y)

        return any_other


class GlobalMix(Mixing):
    def partners(self, model: nn.Module, client: ClientContext) -> Draw:
        rng = client.random("mixing")
        others = [client.subsets[name] for name in sorted(client.subsets) if name != client.name]
        if not others:
            raise InputError("globalmix reads other clients' records, and there are none here.")
        foreign = Subset(others[0].records, torch.cat([other.rows for other in others]))

        def any_record(block: Block) -> tuple[Tensor, Tensor]:
            picks = torch.from_numpy(rng.integers(len(foreign), size=len(block.x)))
            x, y = client.read(foreign, picks, rng)
            return x, client.task.encode(y)

        return any_record


class NaiveMix(Mixing):
    mixes_means = True

    def partners(self, model: nn.Module, client: ClientContext) -> Draw | None:
        if not (pool := client.pool):
            return None
        rng = client.random("mixing")
        per_record = bool(batch_norms(model))  # BatchNorm would cancel what a whole batch shares

        def any_mean(block: Block) -> tuple[Tensor, Tensor]:
            count = len(block.x) if per_record else len(block.sizes)
            if pool.shares is None:
                picks = torch.from_numpy(rng.integers(len(pool), size=count))
            else:  # so that a tiny client's class does not tilt every model
                picks = draw_by(pool.shares, count, rng)
            owners = picks if per_record else picks.repeat_interleave(torch.tensor(block.sizes))
            device = block.x.device
            return to_device(pool.x[picks], device), to_device(pool.y[owners], device)

        return any_mean


@dataclass
class FedMix(NaiveMix):
    """Yoon et al., 2021: NaiveMix's loss, to first order in the mean."""

    expand: str = "logits"

    def mixed_loss(self) -> MixedLoss:
        return EXPANSIONS[self.expand]


def _log_prior(client: ClientContext) -> Tensor:
    """How far the client's classes are from the federation's, or else from equal shares."""
    ratio = client.class_counts / client.records + _SMOOTHING
    if client.pool and client.pool.prior is not None:
        ratio /= to_device(client.pool.prior, ratio.device) + _SMOOTHING
    return ratio.log()
