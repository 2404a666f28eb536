"""The run itself, round by round."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import torch

from fedmix_common import limits
from fedmix_common.errors import ConflictError, DivergedError, InputError
from fedmix_common.evaluation import pooled
from fedmix_common.experiment.advice import likely_cause
from fedmix_common.methods.scaffold import Scaffold, check_room
from fedmix_common.models import ModelFactory, build_model, mean_shape
from fedmix_common.tensors.codec import pack, parameter_names
from fedmix_common.tensors.flat import FlatTensors, layout_difference, size_of
from fedmix_server.means.pool import MeansPool
from fedmix_server.population.base import Population
from fedmix_server.recorder import Recorder
from fedmix_server.rounds.cohort import choose_cohort
from fedmix_server.rounds.collectors import ScoreCollector, UpdateCollector
from fedmix_server.state import GlobalState, advance
from fedmix_server.storage.metrics import RoundMetrics, SiteScore
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.workers.members import Payload

log = logging.getLogger("fedmix")


class Coordinator:
    def __init__(self, population: Population, folder: RunFolder, recording: Executor) -> None:
        self._population = population
        self._experiment = population.experiment
        self._dispatcher = population.dispatcher
        self._folder = folder
        self._recording = recording
        self._recorded: asyncio.Future[None] | None = None
        self._shipped: tuple[FlatTensors, Payload] | None = None

    async def run(
        self,
        factory: ModelFactory | None,
        device: torch.device,
        on_round: Callable[[RoundMetrics], None],
    ) -> None:
        experiment, folder, compute = self._experiment, self._folder, self._dispatcher.compute
        schema, test = await self._population.agree()
        model = await compute(build_model, experiment, schema, factory)
        state = await compute(self._starting_state, model)
        folder.update(data_schema=schema)
        parameters = parameter_names(model)
        shape = await compute(mean_shape, experiment, schema, model)
        exchange = MeansPool(self._population, shape, schema, folder.details)
        recorder = Recorder(experiment, folder, model.to(device), schema, test, on_round)
        try:
            if state.round < experiment.rounds:
                await self._population.assemble()
            try:
                while state.round < experiment.rounds:
                    state, metrics = await self._round(state, exchange, parameters)
                    await self._record(recorder, state, metrics)
            finally:
                if self._recorded:
                    await asyncio.shield(self._recorded)
        except DivergedError as error:
            recorder.keep_last_good()
            raise self._explained(error) from None
        await compute(folder.save_model, state)

    async def _round(
        self, state: GlobalState, exchange: MeansPool, parameters: set[str]
    ) -> tuple[GlobalState, RoundMetrics]:
        experiment, population, dispatcher = self._experiment, self._population, self._dispatcher
        started, number = time.perf_counter(), state.round + 1
        size = experiment.clients_per_round
        cohort = choose_cohort(experiment.seed, number, population.roster(), size)
        model = await self._shipment(state.weights)
        pool = await exchange.pool_for(number, cohort, model)

        phase = population.phase("train", number, cohort)
        scaffold = await self._scaffold(state)
        updates = UpdateCollector(experiment, state.weights, parameters, phase, scaffold)
        await dispatcher.gather(
            phase, updates, [model, *pool], scaffold.drift_for if scaffold else None
        )
        state = replace(state, controls=state.controls | updates.controls)
        with dispatcher.meter.timing("aggregate"):
            state = await dispatcher.compute(
                lambda: advance(state, updates.rule.result(), parameters, experiment.aggregate)
            )
        metrics = RoundMetrics(
            round=number,
            loss=updates.loss,
            seconds=0,
            clients=len(phase.done),
            participants=sorted(phase.done),
            workers=sorted(set(phase.done.values())),
        )
        if experiment.is_sites_run and experiment.is_evaluated(number):
            await self._score_at_sites(state, metrics)
        population.note_absences(cohort, metrics)
        metrics.seconds = round(time.perf_counter() - started, 6)
        return state, metrics

    async def _scaffold(self, state: GlobalState) -> Scaffold | None:
        if not self._experiment.aggregate.scaffold:
            return None
        roster, train = dict(self._population.roster()), self._experiment.train
        return await self._dispatcher.compute(
            Scaffold, state.controls, roster, state.weights, train, state.round + 1
        )

    async def _score_at_sites(self, state: GlobalState, metrics: RoundMetrics) -> None:
        model = await self._shipment(state.delivered)
        phase = self._population.phase("evaluate", state.round, self._population.scorers())
        collector = ScoreCollector()
        await self._dispatcher.gather(phase, collector, [model])
        if scores := collector.scores:
            total = pooled(scores.values())
            metrics.accuracy = metrics.sites_accuracy = total.accuracy
            metrics.test_loss, metrics.test_records = total.loss, total.records
            metrics.tested_at = "sites"
            metrics.sites = {
                site: SiteScore(accuracy=score.accuracy, records=score.records)
                for site, score in sorted(scores.items())
            }

    async def _record(self, recorder: Recorder, state: GlobalState, metrics: RoundMetrics) -> None:
        """Start storing this round once the last is stored, so a crash costs little."""

        def stop_on_error(recorded: asyncio.Future[None]) -> None:
            if not recorded.cancelled() and (error := recorded.exception()):
                self._dispatcher.abort(error)

        if self._recorded:
            with self._dispatcher.meter.timing("record"):
                await asyncio.shield(self._recorded)
        self._dispatcher.meter.close_round(metrics)
        loop = asyncio.get_running_loop()
        self._recorded = loop.run_in_executor(self._recording, recorder.record, state, metrics)
        self._recorded.add_done_callback(stop_on_error)

    async def _shipment(self, weights: FlatTensors) -> Payload:
        if not self._shipped or self._shipped[0] is not weights:
            self._shipped = None  # frees the last one first
            self._shipped = weights, await self._dispatcher.compute(Payload, "model", weights)
        return self._shipped[1]

    def _starting_state(self, model: torch.nn.Module) -> GlobalState:
        initial = pack(model.state_dict())
        if size_of(initial.layout) > limits.MODEL_BYTES // 2:  # a worker's sum is twice as large
            raise InputError(f"The model is past the limit of {limits.MODEL_BYTES // 2:,} bytes.")
        if self._experiment.aggregate.scaffold:
            check_room(initial, self._experiment.partition.clients)
        stored = self._folder.checkpoints.newest()
        if stored and (difference := layout_difference(initial.layout, stored.weights.layout)):
            raise ConflictError(
                f"The model has changed since the run in {self._folder.path} began: {difference}."
            )
        if stored:
            log.info("Resuming after round %d.", stored.round)
        return stored or GlobalState(0, initial)

    def _explained(self, error: DivergedError) -> DivergedError:
        text = str(error)
        if "likely cause" not in text:
            text += " " + likely_cause(self._experiment)
        if kept := self._folder.checkpoints.rounds():
            text += f" The last good checkpoint, of round {kept[-1]}, is kept."
        return DivergedError(text)
