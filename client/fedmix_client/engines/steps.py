"""The steps of local training, as functions of a batch's tensors alone."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from fedmix_client.engines.optimisers import Sgd
from fedmix_client.engines.replay import Replayer, Verdicts
from fedmix_client.engines.replay.replayer import Step
from fedmix_common.experiment import Experiment
from fedmix_common.methods.mix_point import MixPoint
from fedmix_common.methods.mixing import Mixing
from fedmix_common.methods.rehearsal import rehearsed_rows
from fedmix_common.methods.targets import Targets, plain_targets
from fedmix_common.models.outputs import as_logits
from fedmix_common.tangent import Lineariser, widen


class Steps:
    """Each step updates the model, and returns its loss without waiting for the device."""

    def __init__(
        self, experiment: Experiment, cut: MixPoint, precision: str, verdicts: Verdicts | None
    ) -> None:
        self._cut, self._precision, self._lam = cut, precision, experiment.method.lam
        self._optimiser = Sgd(cut.model, experiment.train, experiment.method.mu)
        rows = experiment.train.batch_size + rehearsed_rows(experiment)
        shared = cut.model, self._optimiser.state, rows, verdicts
        self._plain = Replayer(lambda: self._plain_step, *shared)
        self._mixed = Replayer(self._make_mixed_step, *shared)
        self._mixing: Mixing | None = None

    @property
    def is_replaying(self) -> bool:
        return self._plain.is_replaying or self._mixed.is_replaying

    def start(self, round_number: int, mixing: Mixing | None) -> None:
        """Begin a client. Every client that mixes must have the same encoding and loss."""
        self._optimiser.start(round_number)
        self._mixed.reset()
        self._mixing = mixing

    def plain(self, x: Tensor, targets: Targets, count: int = 1) -> Tensor:
        """The rows are `count` batches of one size, end to end."""
        return _take(self._plain, [x, targets.labels], targets.log_prior, count)

    def mixed(self, x: Tensor, foreign: Tensor, targets: Targets, count: int = 1) -> Tensor:
        return _take(self._mixed, [x, foreign, *targets[:3]], targets.log_prior, count)

    def _plain_step(self, x: Tensor, labels: Tensor, log_prior: Tensor | None = None) -> Tensor:
        with self._arithmetic(x):
            logits = widen(as_logits(self._cut.model(x)))
            loss = plain_targets(labels, log_prior).cross_entropy(logits)
        return self._optimiser.step(loss)

    def _make_mixed_step(self) -> Step:
        return partial(self._mixed_step, Lineariser(self._cut))

    def _mixed_step(self, net: Lineariser, x: Tensor, foreign: Tensor, *targets: Tensor) -> Tensor:
        assert self._mixing
        with self._arithmetic(x):
            other = self._mixing.encode(foreign)
            loss = self._mixing.loss(net, x, other, Targets(*targets), self._lam)
        return self._optimiser.step(loss)

    def _arithmetic(self, x: Tensor) -> AbstractContextManager[object]:
        if self._precision == "bf16":
            # A cast that was cached while a partner was encoded would carry no gradient.
            return torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
        return nullcontext()


def _take(replayer: Replayer, rows: list[Tensor], log_prior: Tensor | None, count: int) -> Tensor:
    shared = [] if log_prior is None else [log_prior]
    if count == 1:
        return replayer(*rows, *shared)
    stacks = (each.unflatten(0, (count, -1)) for each in rows)
    return replayer.several(*stacks, *(each.expand(count, -1) for each in shared))
