"""A worker's part in a round: its clients' means, local training and evaluation."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedmix_client.engines.device_cache import DeviceCache, room_on
from fedmix_client.engines.replay import Verdicts
from fedmix_client.engines.replica import Job, Lane, Trained, Training
from fedmix_client.engines.tuning import (
    choose_precision,
    count_lanes,
    is_worth_replaying,
    steps_at_once,
    takes_channels_last,
)
from fedmix_client.engines.weights import copy_by_name, share_memory, tensors_of
from fedmix_client.means.sharing import noise_pool, release_means
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.evaluation import Score, evaluate
from fedmix_common.experiment import Experiment
from fedmix_common.methods.mix_point import HiddenMixPoint
from fedmix_common.models import mean_shape
from fedmix_common.models.layers import example_batch
from fedmix_common.seeds import random_for, seeded_torch


class Interrupted(Exception):
    """The task was withdrawn, so training stopped between two steps."""


class Trainer:
    """Trains any client from the loaded weights.

    One small batch leaves most of a GPU idle, so there clients train side by side, each on a lane
    of its own. No client's result depends on the others, or on the number of `lanes`.
    """

    def __init__(
        self,
        experiment: Experiment,
        schema: DataSchema,
        make_model: Callable[[], nn.Module],
        device: torch.device,
        replay: bool = True,
        lanes: int | None = None,
    ) -> None:
        self._experiment, self._schema, self._device = experiment, schema, device
        self._make_model, self._most_lanes = make_model, lanes
        self.model = self._placed(make_model())
        # With the buffers outside the state_dict, which must not pass between clients either.
        self._weights = {name: own.detach().clone() for name, own in tensors_of(self.model).items()}
        self._resident = DeviceCache(device, room_on(device))
        example = example_batch(schema, self.model)
        self.precision = choose_precision(experiment.train, self.model, example)
        replay = replay and is_worth_replaying(experiment.train, self.model, example)
        self._verdicts: Verdicts | None = {} if replay else None
        self._at_once = steps_at_once(experiment.train, self.model, example) if replay else 1
        self.lanes = [self._lane(self.model)]
        draws_noise = experiment.means.source == "noise"
        self._noise_shape = mean_shape(experiment, schema, self.model) if draws_noise else None

    @property
    def is_replaying(self) -> bool:
        """Whether steps are taken by a recording, which on a GPU is a CUDA graph."""
        return self.lanes[0].steps.is_replaying

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Set the round's global weights."""
        self.model.load_state_dict(state)  # checks names and shapes
        loaded = tensors_of(self.model)
        copy_by_name(self._weights, {name: loaded[name] for name in loaded.keys() & state.keys()})

    def train(self, job: Job, interrupted: Callable[[], bool] = lambda: False) -> Trained:
        results: list[Trained] = []
        self.train_all([job], lambda _, trained: results.append(trained), interrupted)
        return results[0]

    def train_all(
        self,
        jobs: Sequence[Job],
        deliver: Callable[[Job, Trained], None],
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """Train each job from the global weights, and deliver the results as they come."""
        waiting = deque(self._readied(job) for job in jobs)
        active: dict[Lane, tuple[Job, Training]] = {}
        with seeded_torch(0, self._device):  # lanes seed themselves; this spares the caller's draws
            try:
                while waiting or active:
                    self._add_lanes(len(waiting) + len(active))
                    for lane in self.lanes:
                        if waiting and lane not in active:
                            job = self._with_noise_pool(waiting.popleft())
                            active[lane] = job, lane.train(job, self._weights)
                    for lane, (job, training) in list(active.items()):
                        if trained := self._advance(lane, training, len(active) == 1, interrupted):
                            del active[lane]
                            deliver(job, trained)
            finally:
                for lane in active:
                    lane.stream.drain()

    def means(
        self,
        client: str,
        round_number: int,
        share: Subset,
        groups: list[Tensor] | None = None,
        secret: np.random.Generator | None = None,
    ) -> Means:
        """What a client sends. A site gives its own `groups`, and may give its noise's source."""
        encode, lane = None, self.lanes[0]
        if isinstance(lane.cut, HiddenMixPoint):
            lane.restore(self._weights)
            encode = lane.cut.encode_records
        return release_means(
            self._experiment, self._schema, client, round_number, share, encode, groups, secret
        )

    def evaluate(self, share: Subset) -> Score:
        """The score of the global weights."""
        self.lanes[0].restore(self._weights)
        return evaluate(self.model, self._schema, share)

    @staticmethod
    def _advance(
        lane: Lane, training: Training, to_the_end: bool, interrupted: Callable[[], bool]
    ) -> Trained | None:
        with lane.stream:
            while not interrupted():
                if (trained := next(training)) or not to_the_end:
                    return trained
        raise Interrupted

    def _readied(self, job: Job) -> Job:
        """With its records on the device, and its own means, which may need an idle model."""
        experiment, pool = self._experiment, job.pool
        if experiment.means.source == "own":
            pool = self.means(job.client, job.round if experiment.method.layer else 0, job.share)
        return replace(job, share=self._resident.share(job.client, job.share), pool=pool)

    def _with_noise_pool(self, job: Job) -> Job:
        """Drawn when the client starts, since a task may hold thousands."""
        if self._noise_shape is None:
            return job
        rng = random_for(self._experiment.seed, "noise pool", job.round, job.client)
        return replace(job, pool=noise_pool(self._experiment, self._schema, self._noise_shape, rng))

    def _add_lanes(self, wanted: int) -> None:
        # A model that can be replayed is known to keep no state and make no draws in Python.
        if wanted <= len(self.lanes) or not self.is_replaying:
            return
        self._most_lanes = self._most_lanes or count_lanes(self._device)
        while len(self.lanes) < min(wanted, self._most_lanes):
            model = self._placed(self._make_model())
            if share_memory(model, self.model):  # the factory hands out the same layers again
                self._most_lanes = len(self.lanes)
            else:
                self.lanes.append(self._lane(model))

    def _placed(self, model: nn.Module) -> nn.Module:
        model.to(self._device)
        return model.to(memory_format=torch.channels_last) if takes_channels_last(model) else model

    def _lane(self, model: nn.Module) -> Lane:
        choices = self.precision, self._verdicts, self._at_once
        return Lane(self._experiment, self._schema, model, *choices)
