"""Scores that a round waits for: the validation loss, and whatever clients score themselves."""

import json
import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import nn

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError
from fedmix_common.evaluation import evaluate
from fedmix_common.masking.noisy import noisy_layout, noisy_total
from fedmix_common.masking.scores import score_layout, score_of
from fedmix_common.tasks import Score, pooled, task_of
from fedmix_common.tasks.noisy_scores import NoisyScores, scored_rounds
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.state import GlobalState
from fedmix_server.population.base import Population
from fedmix_server.rounds.collectors import NoCollector, ScoreCollector
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.rounds.sum_collectors import Headline
from fedmix_server.storage.metrics import RoundMetrics, SiteScore
from fedmix_server.workers.payloads import ModelPayloads, Payload, for_each
from fedmix_server.workers.registry import Kind

log = logging.getLogger("fedmix")

_ROUGH = 0.03  # of a noisy score's records
_NO_TEST_SUM = (
    "The sites with held-out records (%s) are too few for --min-sites. So scores are not "
    "summed, and the run has only each site's own headline."
)
_NO_VALIDATION_SUM = (
    "The sites with validation records (%s) are too few for --min-sites. So no round is "
    "chosen by its validation loss, and the run does not stop early."
)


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
        self._task = task_of(schema)
        self._has_warned: set[Kind] = set()

    def is_last(self, state: GlobalState) -> bool:
        experiment = self._experiment
        return state.round >= experiment.rounds or state.has_stalled(experiment.stopping.patience)

    async def score(
        self, state: GlobalState, metrics: RoundMetrics
    ) -> tuple[GlobalState, Score | None]:
        """Fill in the metrics. Returns the state, which knows its best round, and sites' score."""
        experiment, score = self._experiment, None
        if experiment.is_sites_run and experiment.has_budget:
            if state.round in scored_rounds(experiment):
                score = await self._noisy_test(state, metrics)
        elif experiment.is_evaluated(state.round):
            if validation := await self._validation(state):
                state = state.validated(validation.loss, validation.records)
                metrics.validation_loss = validation.loss
                metrics.validation_records = validation.records
                if threshold := validation.best_threshold():
                    metrics.threshold = threshold
                    metrics.positive = validation.figures()["positive"]
            if experiment.is_sites_run:
                score = await self._test_at_sites(state, metrics)
        metrics.best_round = state.best.round if state.best else None
        if experiment.personal.epochs is not None and self.is_last(state):
            await self._fine_tune(state, metrics)
        return state, score

    async def let_sites_compare(self, state: GlobalState) -> None:
        if self._experiment.sites.compare and not self._experiment.has_budget:
            phase, model = await self._phase("compare", state, state.delivered)
            await self._population.dispatcher.gather(phase, NoCollector(), model)

    async def _validation(self, state: GlobalState) -> Score | None:
        experiment = self._experiment
        if experiment.is_sites_run and experiment.stopping.holdout and self._has_one_model:
            return (await self._ask_sites("validate", state, state.candidate))[1]
        if self._model is None:
            return None
        return await self._population.dispatcher.compute(self._validate, state.candidate)

    def _validate(self, weights: FlatTensors) -> Score:
        assert self._model is not None and self._population.validation
        self._model.load_state_dict(unpack(weights), strict=False)
        return evaluate(self._model, self._schema, self._population.validation)

    async def _test_at_sites(self, state: GlobalState, metrics: RoundMetrics) -> Score | None:
        request = json.dumps([metrics.threshold, metrics.positive])
        headlines, total = await self._ask_sites("evaluate", state, state.candidate, request)
        total = total.at(metrics.threshold, metrics.positive) if total else None
        if headlines:
            metrics.set_site_scores({site: own.score for site, own in headlines.items()}, total)
        if total:
            below = (s for s, own in headlines.items() if total.telling_figure in own.below_chance)
            metrics.below_chance = sorted(below)
        return total

    async def _noisy_test(self, state: GlobalState, metrics: RoundMetrics) -> Score | None:
        """There are no validation records, so a threshold comes from this score's mean risk."""
        population, epsilon = self._population, self._experiment.privacy.epsilon
        assert epsilon
        form = NoisyScores.suiting(self._task, epsilon, list(population.roster().values()))
        phase, model = await self._phase("evaluate", state, state.candidate)
        total = await population.sums.add_up(phase, noisy_layout(form.shape), form.grid, model)
        sums, noise = noisy_total(total.tensors) if total.tensors else (np.zeros(form.shape), 1.0)
        score, blur = form.score(sums, noise), noise * math.sqrt(sums.size)
        if score and self.is_last(state) and blur > _ROUGH * score.records:
            log.warning(
                "The score is rough: it is of about %d records, and the budget's noise is like "
                "miscounting %d of them. `fedmix evaluate` gives exact figures on any file.",
                *(score.records, blur),
            )
        if score and (threshold := form.threshold(score)):
            metrics.threshold, metrics.positive = threshold, score.figures()["positive"]
            score = score.at(threshold, metrics.positive)
        if total.headlines:
            metrics.set_site_scores(
                {site: own.score for site, own in total.headlines.items()}, score
            )
        return score if total.headlines else None

    async def _fine_tune(self, state: GlobalState, metrics: RoundMetrics) -> None:
        if self._experiment.is_sites_run:
            headlines, total = await self._ask_sites("fine-tune", state, state.delivered)
            each = {site: own.score for site, own in headlines.items()}
        else:
            phase, model = await self._phase("fine-tune", state, state.delivered)
            collector, states = (
                ScoreCollector(self._task),
                partial(for_each, "state", state.clients),
            )
            await self._population.dispatcher.gather(phase, collector, model, states)
            scores = dict(sorted(collector.scores.items()))
            each = {c: SiteScore(records=own.records, **own.figures()) for c, own in scores.items()}
            total = pooled(scores.values()) if scores else None
        if each:
            metrics.set_personal(each, total)

    async def _ask_sites(
        self, kind: Kind, state: GlobalState, weights: FlatTensors, request: str = ""
    ) -> tuple[dict[str, Headline], Score | None]:
        """Each site's headline, and the masked sum of their scores if enough have records."""
        phase, model = await self._phase(kind, state, weights)
        total = await self._population.sums.add_up(phase, score_layout(self._task), request, model)
        if not total.tensors:
            if total.left_out and kind not in self._has_warned:
                self._has_warned.add(kind)
                warning = _NO_VALIDATION_SUM if kind == "validate" else _NO_TEST_SUM
                log.warning(warning, listed(total.left_out))
            return total.headlines, None
        try:
            return total.headlines, score_of(self._task, total.tensors)
        except FedmixError as error:
            log.warning("The sites' summed score in round %d is dropped: %s.", state.round, error)
            return total.headlines, None

    async def _phase(
        self, kind: Kind, state: GlobalState, weights: FlatTensors
    ) -> tuple[Phase, list[Payload]]:
        population = self._population
        model = await population.dispatcher.compute(self._payloads.of, weights)
        return population.phase(kind, state.round, population.scorers()), model
