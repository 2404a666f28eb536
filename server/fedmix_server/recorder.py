"""Evaluates and stores each round. It runs on its own thread, while the next round trains."""

from collections.abc import Callable, Sequence

from torch import nn

from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import DivergedError
from fedmix_common.evaluation import evaluate
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.advice import likely_cause
from fedmix_common.seeds import random_for
from fedmix_common.tasks import Score, pooled
from fedmix_common.tensors.codec import split_groups, unpack
from fedmix_common.updates.state import GlobalState
from fedmix_server.rounds.collapse import CollapseWatch
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder


class Recorder:
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        model: nn.Module,
        schema: DataSchema,
        test: Subset | None,
        clients: Sequence[str],
        on_round: Callable[[RoundMetrics], None],
    ) -> None:
        self._clients = clients
        self._experiment = experiment
        self._folder = folder
        self._model = model
        self._schema = schema
        self._local = {name: model.state_dict()[name].clone() for name in folder.info().local}
        self._test = None if self._local and experiment.is_sites_run else test  # no model is here
        self._on_round = on_round
        self._watch = CollapseWatch(experiment)
        for metrics in folder.metrics:
            self._watch.observe(metrics)

    def record(self, state: GlobalState, metrics: RoundMetrics, score: Score | None) -> None:
        """The sites' `score` gives way to one on the coordinator's test set."""
        if self._test and self._experiment.is_evaluated(state.round):
            score = self._evaluate(state, self._test, metrics)
        if score is not None and state.round == (metrics.best_round or self._experiment.rounds):
            self._folder.details.save_score(state.round, score)
        # Metrics first: a line with no checkpoint is dropped on resume, but the reverse is a gap.
        self._folder.metrics.append(metrics)
        self._watch.observe(metrics)
        self._on_round(metrics)
        self._watch.check()
        self._folder.checkpoints.save(state)
        self._folder.checkpoints.keep_only(
            {state.round, state.round - 1, self._watch.last_good_round}
        )

    def keep_last_good(self) -> None:
        """After a divergence, drop the checkpoints that came after the last good evaluation."""
        if self._watch.last_good_round in self._folder.checkpoints.rounds():
            self._folder.checkpoints.keep_only(range(self._watch.last_good_round + 1))

    def _evaluate(self, state: GlobalState, test: Subset, metrics: RoundMetrics) -> Score:
        self._model.load_state_dict(unpack(state.candidate), strict=False)
        score = (
            self._score_of_clients(state, test)
            if self._local
            else evaluate(self._model, self._schema, test)
        )
        if not score.loss < float("inf"):
            raise DivergedError(
                f"Training diverged in round {state.round}: the test loss is {score.loss}. "
                + likely_cause(self._experiment)
            )
        metrics.set_score(score := score.at(metrics.threshold, metrics.positive), "coordinator")
        return score

    def _score_of_clients(self, state: GlobalState, test: Subset) -> Score:
        """Their own models' mean score, at the cost of one: each gets a part of the test set."""
        order = random_for(self._experiment.seed, "test parts").permutation(len(test))
        parts, scores = test.rows[order].tensor_split(len(self._clients)), []
        for client, rows in zip(self._clients, parts, strict=True):
            own = split_groups(state.clients.get(client, {}))["local"]
            self._model.load_state_dict(self._local | own, strict=False)
            scores.append(evaluate(self._model, self._schema, Subset(test.records, rows)))
        return pooled(scores)
