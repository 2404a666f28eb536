"""One copy of the model, and one client's round on it."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedmix_client.engines.batches import LocalBatches, Reader, count_batches, draw_blocks
from fedmix_client.engines.loss_log import LossLog
from fedmix_client.engines.optimisers import make_optimiser
from fedmix_client.engines.weights import copy_by_name, tensors_of
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.devices import to_device
from fedmix_common.evaluation import evaluate
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.learning import Train
from fedmix_common.methods.base import Method
from fedmix_common.methods.context import ClientContext, Loss, Tensors
from fedmix_common.methods.custom import as_tensors
from fedmix_common.models.layers import batch_norms, frozen_layers, start_training
from fedmix_common.seeds import derive_seed, random_for, seed_torch
from fedmix_common.tasks import task_of

# BatchNorm over fewer records can divide by almost zero, and one such step ruins a ResNet.
_FEWEST_FOR_STATISTICS = 5
_RECORDS_FOR_A_LOSS = 256


class Interrupted(Exception):
    """The task was withdrawn, so training stopped between two steps."""


@dataclass(frozen=True)
class Job:
    client: str
    round: int
    subset: Subset
    method: Method
    train: Train  # for the batches
    lr: float
    pool: Means | None = None
    others: dict[str, Subset] = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    local: Tensors = field(default_factory=dict)  # the client's own part of the model
    message: Tensors = field(default_factory=dict)
    seed: int | None = None  # of its batches and other draws, in place of the experiment's
    noise: float | None = None  # under a budget: DP-SGD's noise, over the clip
    records: int | None = None  # and a site's noisy count, which stands for the true one

    def seed_under(self, experiment: Experiment) -> int:
        return experiment.seed if self.seed is None else self.seed


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # the live one, so valid until more is trained
    loss: float  # the objective's mean over the steps
    state: Tensors
    extras: Tensors


class Replica:
    def __init__(
        self, experiment: Experiment, schema: DataSchema, model: nn.Module, precision: str
    ) -> None:
        self.experiment, self.schema, self.model = experiment, schema, model
        self.precision, self.task = precision, task_of(schema)
        self.device = next(model.parameters()).device
        self.optimiser = make_optimiser(model, experiment.train, experiment.method.mu)
        self.class_counts = torch.zeros(self.task.outputs, device=self.device)  # a replay reads it
        self._frozen, self._batch_norms = list(frozen_layers(model)), batch_norms(model)
        self._is_trained = [(own, own.requires_grad) for own in model.parameters()]
        fewest = min(_FEWEST_FOR_STATISTICS, experiment.train.batch_size)
        self.fewest_records = fewest if self._batch_norms else 1  # in a batch

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        copy_by_name(tensors_of(self.model), weights)

    def reset_for(self, job: Job, weights: Mapping[str, Tensor]) -> None:
        """Leave nothing of the last client."""
        self.restore({**weights, **job.local})
        for parameter, is_trained in self._is_trained:
            parameter.requires_grad_(is_trained)
        start_training(self.model, self._frozen)
        if len(job.subset) < self.fewest_records or job.train.batch_size == 1:
            for layer in self._batch_norms:
                layer.eval()
        self.optimiser.start(job.lr)
        counts = self.task.counts(job.subset.records.y[job.subset.rows])
        self.class_counts.copy_(to_device(counts, self.device))
        seed = job.seed_under(self.experiment)
        seed_torch(derive_seed(seed, "train", job.round, job.client), self.device)

    def arithmetic(self) -> AbstractContextManager[object]:
        if self.precision == "bf16":
            # A cast that was cached while a partner was encoded would carry no gradient.
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        return nullcontext()


def start_round(
    replica: Replica,
    job: Job,
    weights: Mapping[str, Tensor],
    step: Callable[[Loss, Tensor, Any], Tensor],
) -> ClientContext:
    replica.reset_for(job, weights)
    return ClientContext(
        task=replica.task,
        class_counts=replica.class_counts,
        name=job.client,
        round=job.round,
        lr=job.lr,
        records=len(job.subset),
        pool=job.pool,
        state={name: own.to(replica.device, copy=True) for name, own in job.state.items()},
        message={name: to_device(own, replica.device) for name, own in job.message.items()},
        optimiser=replica.optimiser,
        step=step,
        random=lambda purpose: random_for(
            job.seed_under(replica.experiment), purpose, job.round, job.client
        ),
        subsets=ChainMap({job.client: job.subset}, job.others),
        read=Reader(replica.schema, replica.device, job.train.augment),
    )


class LocalRound:
    """What a method is given to train one client with, and what comes of it."""

    def __init__(
        self,
        replica: Replica,
        job: Job,
        weights: Mapping[str, Tensor],
        step: Callable[[Replica, ClientContext, Loss, Tensor, Any], Tensor],
        interrupted: Callable[[], bool],
        block_scale: int = 1,
    ) -> None:
        self.client = start_round(replica, job, weights, self._logged_step)
        self._replica, self._job, self._step, self._interrupted = replica, job, step, interrupted
        self.losses = LossLog(replica.experiment, job.client, job.round, replica.optimiser.weights)
        read = Reader(replica.schema, replica.device, job.train.augment)
        rng, fewest = self.client.random("batches"), replica.fewest_records
        draw = partial(draw_blocks, job.subset, job.train, fewest, read, rng, block_scale)
        self.batches = LocalBatches(
            lambda: job.method.prepare_blocks(replica.model, draw(), self.client),
            count_batches(len(job.subset), job.train, fewest),
            self._between_batches,
        )

    def finish(self, extras: object) -> Trained:
        model, subset = self._replica.model, self._job.subset
        loss = self.losses.mean()
        if loss is None:  # the method took its steps by itself
            sample = Subset(subset.records, subset.rows[:: len(subset) // _RECORDS_FOR_A_LOSS + 1])
            loss = evaluate(model, self._replica.schema, sample).loss
        state = as_tensors(self.client.state, "train", "client.state")
        extras = as_tensors({} if extras is None else extras, "train", "its result")
        return Trained(model, loss, state, extras)

    def _logged_step(self, loss_of: Loss, x: Tensor, y: Any) -> Tensor:
        loss = self._step(self._replica, self.client, loss_of, x, y)
        self.losses.add(loss)
        return loss

    def _between_batches(self) -> None:
        if self._interrupted():
            raise Interrupted
        if self.losses.is_due:
            self.losses.read()
