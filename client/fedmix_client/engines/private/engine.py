"""Poisson batches, each record's gradient clipped, and noise on their sum."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedmix_client.engines.engine import Deliver, Engine
from fedmix_client.engines.private.clipping import BatchLoss, NoRule, add_one_by_one, add_vectorised
from fedmix_client.engines.private.one_pass import add_in_one_pass
from fedmix_client.engines.private.randomness import KeyedRandom
from fedmix_client.engines.private.screening import keeps_records_apart
from fedmix_client.engines.replica import Interrupted, Job, Replica, Trained, start_round
from fedmix_client.engines.weights import copy_by_name
from fedmix_common.accountant import sampling_of
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import ClientContext, Loss
from fedmix_common.models.layers import example_batch, multiply_adds
from fedmix_common.seeds import seeded_torch

# A batch goes through the model in parts, so that its size does not decide the memory.
_WORK_A_PART = {"cpu": 2**27, "cuda": 2**33}  # multiply-adds
_VALUES_A_PART = 2**22


class PrivateEngine(Engine):
    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        model, schema = replica.model, replica.schema
        self.is_in_one_pass = keeps_records_apart(model)
        self.is_vectorised = True
        work = multiply_adds(model, example_batch(schema, model))
        by_work = _WORK_A_PART.get(replica.device.type, 2**27) // max(1, work)
        self._part = max(8, min(by_work, _VALUES_A_PART // math.prod(schema.input_shape)))

    def train(self, jobs: Iterable[Job], deliver: Deliver, interrupted: Callable[[], bool]) -> None:
        with seeded_torch(0, self.replica.device):
            for job in jobs:
                self._train_one(job, interrupted)
                model = self.replica.model
                copy_by_name(dict(model.named_buffers()), self.weights)  # they got no noise
                deliver(job, Trained(model, 0.0, {}, {}))  # nor would a loss

    def _train_one(self, job: Job, interrupted: Callable[[], bool]) -> None:
        if job.noise is None:
            raise ValueError("Under a budget, a job must say how much noise it gets.")
        client, random = self.start(job), KeyedRandom(self._key_for(job))
        records = job.records or len(job.subset)
        rate, steps = sampling_of(job.train, records)
        for _ in range(steps):
            if interrupted():
                raise Interrupted
            batch = random.poisson_sample(len(job.subset), rate)
            sums = self.clipped_sums(job, client, batch)
            self._descend(sums, random, job.noise, rate * records)

    def start(self, job: Job) -> ClientContext:
        client = start_round(self.replica, job, self.weights, _no_step)
        client.random = cache(client.random)  # each step goes on with the last one's draws
        return client

    def clipped_sums(self, job: Job, client: ClientContext, batch: Tensor) -> list[Tensor]:
        """For each weight. One record more or less moves them all together by at most the clip."""
        model = self.replica.model
        sums = [torch.zeros_like(own) for own in self.replica.optimiser.weights]
        for block in job.method.prepare_blocks(model, self._blocks(job, client, batch), client):
            self._add(sums, lambda x, y: job.method.loss(model, x, y, client), block.x, block.y)
        return sums

    def _blocks(self, job: Job, client: ClientContext, batch: Tensor) -> Iterator[Block]:
        rng = client.random("batches")
        for part in batch.split(self._part) if len(batch) else ():
            # As batches of one, so that no record decides which mean another is mixed with.
            yield Block(*client.read(job.subset, part, rng), [1] * len(part), 1, part)

    def _add(self, sums: list[Tensor], loss_of: BatchLoss, x: Tensor, y: Any) -> None:
        """By the fastest way that the model allows. One that gives up has added nothing."""
        weights, clip = self.replica.optimiser.weights, self.replica.experiment.privacy.clip
        if self.is_in_one_pass:
            with suppress(NoRule):
                return add_in_one_pass(sums, weights, loss_of(x, y), len(x), clip)
            self.is_in_one_pass = False
        if self.is_vectorised and isinstance(y, Tensor):  # FedMix's tangents do not cross vmap
            with suppress(NoRule):
                return add_vectorised(sums, self.replica.model, loss_of, x, y, clip)
            self.is_vectorised = False
        return add_one_by_one(sums, weights, loss_of, x, y, clip)

    def _descend(
        self, sums: list[Tensor], random: KeyedRandom, noise: float, expected: float
    ) -> None:
        """The batch's actual size would tell of its records, so the expected one divides."""
        deviation = noise * self.replica.experiment.privacy.clip
        for weight, total in zip(self.replica.optimiser.weights, sums, strict=True):
            noisy = random.normal(total.numel(), deviation).view(total.shape).add_(total.cpu())
            weight.grad = total.copy_(noisy.div_(expected))
        self.replica.optimiser.step()

    def _key_for(self, job: Job) -> bytes:
        """A benchmark's noise follows its seed, so it repeats, and protects nothing."""
        experiment = self.replica.experiment
        if experiment.is_sites_run:
            return secrets.token_bytes(32)
        words = f"{job.seed_under(experiment)}/private/{job.round}/{job.client}"
        return hashlib.sha256(words.encode()).digest()


def _no_step(loss_of: Loss, x: Tensor, y: Any) -> Tensor:
    raise RuntimeError("Under a budget, a method takes no steps of its own.")
