"""One copy of the model, on which one client at a time trains."""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmix_client.engines.batches import Block, Preparer, batch_edges, epoch_blocks
from fedmix_client.engines.divergence import check_losses
from fedmix_client.engines.replay import Verdicts
from fedmix_client.engines.steps import Steps
from fedmix_client.engines.stream import Stream
from fedmix_client.engines.weights import copy_by_name, tensors_of
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.devices import to_device
from fedmix_common.experiment import Experiment
from fedmix_common.methods.mix_point import HiddenMixPoint, cut_for
from fedmix_common.methods.mixing import METHODS, Mixing, Surroundings
from fedmix_common.methods.rehearsal import Rehearsal
from fedmix_common.methods.targets import mixed_targets, plain_targets
from fedmix_common.models.layers import frozen_layers
from fedmix_common.seeds import derive_seed, random_for, seed_torch

# BatchNorm over fewer records can divide by almost zero, and one such step ruins a ResNet.
_FEWEST_FOR_STATISTICS = 5
_SMOOTHING = 0.01  # the share of a class that a client lacks
_STEPS_UNREAD = 250  # reading losses waits for a GPU, so it is done seldom


@dataclass(frozen=True)
class Job:
    client: str
    round: int
    share: Subset
    pool: Means | None = None
    everyone: Mapping[str, Subset] | None = None
    drift: Mapping[str, Tensor] | None = None  # SCAFFOLD's move of each parameter, over the round


@dataclass(frozen=True)
class Trained:
    state: Mapping[str, Tensor]  # the live model's, so valid until more is trained
    loss: float  # the objective's mean over the steps


Training = Generator[Trained | None, None, None]  # None between steps, and the result at the end


class Lane:
    def __init__(
        self,
        experiment: Experiment,
        schema: DataSchema,
        model: nn.Module,
        precision: str,
        verdicts: Verdicts | None,
        at_once: int,
    ) -> None:
        self._experiment, self._schema, self.model = experiment, schema, model
        self._at_once = at_once  # steps
        self._device = next(model.parameters()).device
        self.cut = cut_for(experiment, schema, model)
        self.steps = Steps(experiment, self.cut, precision, verdicts)
        self.stream = Stream(self._device)
        self._prepare = Preparer(schema, self._device, experiment.train.augment)
        self._frozen = list(frozen_layers(model))
        self._batch_norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        fewest = min(_FEWEST_FOR_STATISTICS, experiment.train.batch_size)
        self._fewest = fewest if self._batch_norms else 1

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        copy_by_name(tensors_of(self.model), weights)

    def train(self, job: Job, weights: Mapping[str, Tensor]) -> Training:
        """Advance it only inside `self.stream`. The result does not depend on earlier work."""
        self.stream.follow()
        self.restore(weights)
        self.model.train()
        for layer in self._frozen:
            layer.eval()
        if len(job.share) < self._fewest or self._experiment.train.batch_size == 1:
            for layer in self._batch_norms:
                layer.eval()
        losses: list[float] = []
        unread, count = [], 0
        for taken in self._take_steps(job):
            unread.append(taken)
            count += taken.numel()
            if count >= _STEPS_UNREAD:
                losses += yield from self._read(unread, job)
                unread, count = [], 0
            yield None
        with torch.no_grad():  # no loss has seen the last step's result
            trained: list[Tensor] = [own for own in self.model.parameters() if own.requires_grad]
            zero_if_finite = 0 * torch.stack(torch._foreach_norm(trained, 1)).sum()
        losses += (yield from self._read([*unread, zero_if_finite], job))[:-1]
        yield Trained(self.model.state_dict(), math.fsum(losses) / max(1, len(losses)))

    def _read(self, losses: list[Tensor], job: Job) -> Generator[None, None, list[float]]:
        arriving = torch.hstack(losses).to("cpu", non_blocking=True)
        while self.stream.is_busy():
            yield None  # other lanes are fed meanwhile
        values = arriving.tolist()
        check_losses(values, self._experiment, job.client, job.round)
        return values

    def _take_steps(self, job: Job) -> Iterator[Tensor]:
        experiment, mixing, log_prior = self._experiment, self._mixing(job), self._log_prior(job)
        self.steps.start(job.round, mixing)
        rng = random_for(experiment.seed, "batches", job.round, job.client)
        seed_torch(derive_seed(experiment.seed, "train", job.round, job.client), self._device)
        rehearsal, (weights, nudges) = self._rehearsal(job), self._nudges(job)
        is_hidden = isinstance(self.cut, HiddenMixPoint)
        for block in self._blocks(len(job.share), rng):
            x, labels = self._prepare(job.share, block.positions, rng)
            if extended := rehearsal and rehearsal.extend(block, x, labels):
                block, x, labels = extended.block, extended.x, extended.labels
            targets = plain_targets(labels, log_prior)
            if mixing:
                foreign, foreign_labels = mixing.draw(block)
                targets = mixed_targets(labels, foreign_labels, experiment.method.lam, log_prior)
            targets = extended.weighted(targets) if extended else targets
            for batches, rows in block.runs(1 if nudges or is_hidden else self._at_once):
                count = batches.stop - batches.start
                if mixing:
                    partners = foreign[rows if len(foreign) == len(x) else batches]
                    yield self.steps.mixed(x[rows], partners, targets.take(rows), count)
                if not mixing or is_hidden:
                    yield self.steps.plain(x[rows], targets.take(rows), count)
                if nudges:
                    torch._foreach_add_(weights, nudges)

    def _rehearsal(self, job: Job) -> Rehearsal | None:
        if not (self._experiment.means.rehearse and job.pool):
            return None
        rng = random_for(self._experiment.seed, "rehearsal", job.round, job.client)
        return Rehearsal(self._experiment, job.pool, self._device, rng)

    def _nudges(self, job: Job) -> tuple[list[Tensor], list[Tensor]]:
        """The trained weights, and each one's share of the drift for one batch."""
        train, drift = self._experiment.train, job.drift
        if not drift:
            return [], []
        batches = train.epochs * (
            len(batch_edges(len(job.share), train.batch_size, self._fewest)) - 1
        )
        weights = {
            name: own.detach() for name, own in self.model.named_parameters() if own.requires_grad
        }
        return list(weights.values()), [
            torch.empty_like(own).copy_(to_device(drift[name], self._device)).div_(batches)
            for name, own in weights.items()
        ]

    def _mixing(self, job: Job) -> Mixing | None:
        method, rehearses = self._experiment.method, self._experiment.means.rehearse
        around = Surroundings(
            client=job.client,
            share=job.share,
            pool=job.pool,
            everyone=job.everyone,
            expand=method.expand,
            cut=self.cut,
            prepare=self._prepare,
            mean_per_record=bool(self._batch_norms),  # it would cancel what a whole batch shares
            rng=random_for(self._experiment.seed, "mixing", job.round, job.client),
        )
        return METHODS[method.name](around) if method.lam or rehearses else None

    def _blocks(self, count: int, rng: np.random.Generator) -> Iterator[Block]:
        train = self._experiment.train
        width = math.prod(self._schema.input_shape) + len(self._schema.classes)
        scale = 4 if self._at_once > 1 else 1
        for _ in range(train.epochs):
            yield from epoch_blocks(count, train.batch_size, width, rng, self._fewest, scale)

    def _log_prior(self, job: Job) -> Tensor | None:
        """How far the client's classes are from the federation's, or else from equal shares."""
        experiment = self._experiment
        if not experiment.train.logit_adjust or (experiment.shares_means and not job.pool):
            return None
        counts = job.share.records.y[job.share.rows].bincount(minlength=len(self._schema.classes))
        ratio = counts / len(job.share) + _SMOOTHING
        if job.pool and job.pool.prior is not None:
            ratio /= job.pool.prior + _SMOOTHING
        return to_device(ratio.log(), self._device)
