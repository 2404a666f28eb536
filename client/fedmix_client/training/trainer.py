"""One client's work in a round: its means, its local training and its evaluation."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmix_client.training.batches import Block, Preparer, epoch_blocks
from fedmix_client.training.cut import HiddenCut, cut_for
from fedmix_client.training.divergence import check_losses
from fedmix_client.training.methods import METHODS, Mixing, Surroundings
from fedmix_client.training.release import noise_pool, release_means
from fedmix_client.training.resident import Resident, room_on
from fedmix_client.training.steps import Steps
from fedmix_client.training.targets import mixed_targets, plain_targets
from fedmix_client.training.tuning import choose_precision, is_worth_replaying, takes_channels_last
from fedmix_client.training.weights import GlobalWeights
from fedmix_common.data.records import Means, Share
from fedmix_common.data.schema import DataSchema
from fedmix_common.evaluation import Score, evaluate
from fedmix_common.experiment import Experiment
from fedmix_common.models import mean_shape
from fedmix_common.models.layers import example_batch
from fedmix_common.seeds import derive_seed, random_for, seeded_torch

# BatchNorm over fewer records can divide by almost zero, and one such step ruins a ResNet.
_FEWEST_FOR_STATISTICS = 5


class Interrupted(Exception):
    """The task was withdrawn, so training stopped between two steps."""


@dataclass(frozen=True)
class Trained:
    state: Mapping[str, Tensor]  # may be the live model's, so valid until the trainer's next call
    loss: float  # the objective's mean over the steps


class Trainer:
    """Trains any client from the loaded weights. It takes over `model`, and moves it."""

    def __init__(
        self,
        experiment: Experiment,
        schema: DataSchema,
        model: nn.Module,
        device: torch.device,
        replay: bool = True,
    ) -> None:
        self._experiment, self._schema, self._device = experiment, schema, device
        self._model = model.to(device)
        if takes_channels_last(model):
            model.to(memory_format=torch.channels_last)
        self._cut = cut_for(experiment, schema, model)
        self._prepare = Preparer(schema, device, experiment.train.augment)
        self._batch_norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        fewest = min(_FEWEST_FOR_STATISTICS, experiment.train.batch_size)
        self._fewest = fewest if self._batch_norms else 1
        self._global = GlobalWeights(model)
        self._resident = Resident(device, room_on(device))
        example = example_batch(schema, model)
        self.precision = choose_precision(experiment.train, model, example)
        replay = replay and is_worth_replaying(experiment.train, model, example)
        self._steps = Steps(experiment, self._cut, self.precision, replay)

    @property
    def is_replaying(self) -> bool:
        """Whether full batches are taken by a recorded step, which on a GPU is a CUDA graph."""
        return self._steps.is_replaying

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Set the round's global weights."""
        self._global.load(state)

    def train(
        self,
        client: str,
        round_number: int,
        share: Share,
        pool: Means | None,
        everyone: Mapping[str, Share] | None,
        interrupted: Callable[[], bool],
    ) -> Trained:
        """Train from the global weights. The result does not depend on any earlier call."""
        experiment, train = self._experiment, self._experiment.train
        self._global.restore()
        mixing = self._mixing(client, round_number, share, pool, everyone)
        self._model.train()
        if len(share) < self._fewest or train.batch_size == 1:
            for layer in self._batch_norms:
                layer.eval()
        self._steps.start(round_number, mixing)
        nearby, log_prior = self._resident.share(client, share), self._log_prior(share)
        rng = random_for(experiment.seed, "batches", round_number, client)
        total, steps = 0.0, 0
        seed = derive_seed(experiment.seed, "train", round_number, client)
        with seeded_torch(seed, self._device):
            for block in self._blocks(len(share), rng):
                x, labels = self._prepare(nearby.take(block.positions), rng)
                losses = list(self._take_steps(mixing, block, x, labels, log_prior, interrupted))
                values = torch.stack(losses).tolist()  # a GPU is awaited only between blocks
                check_losses(values, experiment, client, round_number)
                total, steps = total + sum(values), steps + len(values)
        with torch.no_grad():  # no loss has seen the last step's result
            if not torch.stack([own.sum() for own in self._model.parameters()]).isfinite().all():
                check_losses([math.nan], experiment, client, round_number)
        state = {name: own.contiguous() for name, own in self._model.state_dict().items()}
        return Trained(state, total / max(1, steps))

    def means(
        self,
        client: str,
        round_number: int,
        share: Share,
        groups: list[Tensor] | None = None,
        secret: np.random.Generator | None = None,
    ) -> Means:
        """What a client sends. A site gives its own `groups`, and may give its noise's source."""
        encode = None
        if isinstance(self._cut, HiddenCut):
            self._global.restore()
            encode = self._cut.encode_records
        return release_means(
            self._experiment, self._schema, client, round_number, share, encode, groups, secret
        )

    def evaluate(self, share: Share) -> Score:
        """The score of the global weights."""
        self._global.restore()
        return evaluate(self._model, self._schema, share)

    def _mixing(
        self,
        client: str,
        round_number: int,
        share: Share,
        pool: Means | None,
        everyone: Mapping[str, Share] | None,
    ) -> Mixing | None:
        experiment, method = self._experiment, self._experiment.method
        rng = random_for(experiment.seed, "mixing", round_number, client)
        if experiment.means.source == "own":
            pool = self.means(client, round_number if method.layer else 0, share)
        elif experiment.means.source == "noise":
            shape = mean_shape(experiment, self._schema, self._model)
            pool = noise_pool(experiment, self._schema, shape, rng)
        around = Surroundings(
            client=client,
            share=self._resident.share(client, share),
            pool=pool,
            everyone=everyone,
            expand=method.expand,
            cut=self._cut,
            prepare=self._prepare,
            mean_per_record=bool(self._batch_norms),  # it would cancel what a whole batch shares
            rng=rng,
        )
        return METHODS[method.name](around) if method.lam else None

    def _blocks(self, count: int, rng: np.random.Generator) -> Iterator[Block]:
        train = self._experiment.train
        width = math.prod(self._schema.input_shape) + len(self._schema.classes)
        for _ in range(train.epochs):
            yield from epoch_blocks(count, train.batch_size, width, rng, self._fewest)

    def _take_steps(
        self,
        mixing: Mixing | None,
        block: Block,
        x: Tensor,
        labels: Tensor,
        log_prior: Tensor | None,
        interrupted: Callable[[], bool],
    ) -> Iterator[Tensor]:
        plain = plain_targets(labels, log_prior)
        if mixing:
            foreign, foreign_labels = mixing.draw(block)
            mixed = mixed_targets(labels, foreign_labels, self._experiment.method.lam, log_prior)
        for step, batch in enumerate(block.batches):
            if interrupted():
                raise Interrupted
            if mixing:
                yield self._steps.mixed(x[batch], foreign[step], mixed.take(batch))
            if not mixing or isinstance(self._cut, HiddenCut):
                yield self._steps.plain(x[batch], plain.take(batch))

    def _log_prior(self, share: Share) -> Tensor | None:
        if not self._experiment.train.logit_adjust:
            return None
        counts = share.records.y[share.rows].bincount(minlength=len(self._schema.classes))
        return (counts / len(share) + 0.01).log().to(self._device)
