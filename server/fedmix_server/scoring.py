"""Scores that a round waits for: the validation loss, and whatever clients score themselves."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fedmix_common.data.schema import DataSchema
from fedmix_common.evaluation import evaluate
from fedmix_common.tasks import Score, pooled, task_of
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.state import GlobalState
from fedmix_server.population.base import Population
from fedmix_server.rounds.collectors import ScoreCollector
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.workers.payloads import ModelPayloads, for_each
from fedmix_server.workers.registry import Kind


class Scorer:
    def __init__(
        self,
        population: Population,
        schema: DataSchema,
        payloads: ModelPayloads,
        make_model: Callable[[], nn.Module],
        has_one_model: bool,
    ) -> None:
        """Where clients keep part of the model, an earlier round cannot be delivered."""
        self._population, self._schema, self._payloads = population, schema, payloads
        self._experiment, self._has_one_model = population.experiment, has_one_model
        self._model = make_model() if population.validation and has_one_model else None

    def is_last(self, state: GlobalState) -> bool:
        experiment = self._experiment
        return state.round >= experiment.rounds or state.has_stalled(experiment.stopping.patience)

    async def score(
        self, state: GlobalState, metrics: RoundMetrics
    ) -> tuple[GlobalState, Score | None]:
        """Fill in the metrics. Returns the state, which knows its best round, and sites' score."""
        experiment, score = self._experiment, None
        if experiment.is_evaluated(state.round):
            tests, validation = await self._test_and_validation(state)
            if validation and self._has_one_model:
                state = state.validated(validation.loss, validation.records)
                metrics.validation_loss = validation.loss
                metrics.validation_records = validation.records
                if threshold := validation.best_threshold():
                    metrics.threshold = threshold
                    metrics.positive = validation.figures()["positive"]
            if tests:
                tests = {
                    site: own.at(metrics.threshold, metrics.positive) for site, own in tests.items()
                }
                metrics.set_client_scores(tests)
                score = pooled(tests.values()).at(metrics.threshold, metrics.positive)
                metrics.set_score(score, "sites")
        metrics.best_round = state.best.round if state.best else None
        if experiment.personal.epochs is not None and self.is_last(state):
            scores = await self._ask("fine-tune", state, state.delivered, "test")
            if scores["test"]:
                metrics.set_personal(scores["test"])
        return state, score

    async def let_sites_compare(self, state: GlobalState) -> None:
        if self._experiment.sites.compare:
            await self._ask("compare", state, state.delivered)

    async def _test_and_validation(
        self, state: GlobalState
    ) -> tuple[dict[str, Score], Score | None]:
        if self._experiment.is_sites_run:
            scores = await self._ask("evaluate", state, state.candidate, "test", "validation")
            parts = scores["validation"].values()
            return scores["test"], pooled(parts) if parts else None
        if self._model is None:
            return {}, None
        return {}, await self._population.dispatcher.compute(self._validate, state.candidate)

    def _validate(self, weights: FlatTensors) -> Score:
        assert self._model is not None and self._population.validation
        self._model.load_state_dict(unpack(weights), strict=False)
        return evaluate(self._model, self._schema, self._population.validation)

    async def _ask(
        self, kind: Kind, state: GlobalState, weights: FlatTensors, *parts: str
    ) -> dict[str, dict[str, Score]]:
        population, collector = self._population, ScoreCollector(task_of(self._schema), *parts)
        model = await population.dispatcher.compute(self._payloads.of, weights)
        phase = population.phase(kind, state.round, population.scorers())
        states = partial(for_each, "state", state.clients)
        await population.dispatcher.gather(phase, collector, model, states)
        return {part: dict(sorted(scores.items())) for part, scores in collector.scores.items()}
