"""The run itself, round by round."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import torch
from torch import nn

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import DivergedError
from fedmix_common.experiment.advice import likely_cause
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.methods.base import overrides
from fedmix_common.methods.catalogue import make_method
from fedmix_common.methods.context import ServerContext, Tensors
from fedmix_common.methods.custom import MethodFile, as_tensors
from fedmix_common.models import ModelFactory, build_model, mean_shape
from fedmix_common.models.whole import WholeModel
from fedmix_common.tasks import Score
from fedmix_common.tensors.codec import parameter_names, unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.pipeline import Pipeline
from fedmix_common.updates.rules import most_weight
from fedmix_common.updates.state import GlobalState, advance
from fedmix_server.global_model import check_state_size, start_or_resume
from fedmix_server.means.centres_pool import CentresPool
from fedmix_server.means.pool import MeansPool
from fedmix_server.population.base import Population
from fedmix_server.recorder import Recorder
from fedmix_server.rounds.cohort import choose_cohort
from fedmix_server.rounds.collectors import MaskedUpdates, UpdateCollector, Updates
from fedmix_server.rounds.phase import Phase
from fedmix_server.scoring import Scorer
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.workers.dispatcher import OwnPayloads
from fedmix_server.workers.payloads import ModelPayloads, Payload, for_each

log = logging.getLogger("fedmix")


class Coordinator:
    def __init__(self, population: Population, folder: RunFolder, recording: Executor) -> None:
        self._population, self._dispatcher = population, population.dispatcher
        self._folder, self._recording = folder, recording
        self._recorded: asyncio.Future[None] | None = None

    async def run(
        self,
        factory: ModelFactory | None,
        method_file: MethodFile | None,
        device: torch.device,
        on_round: Callable[[RoundMetrics], None],
    ) -> None:
        schema, test = await self._population.agree()
        compute = self._dispatcher.compute
        state, model = await compute(self._set_up, schema, factory, method_file, device)
        clients = list(self._population.roster())
        recorder = Recorder(self._experiment, self._folder, model, schema, test, clients, on_round)
        try:
            if not self._scorer.is_last(state):
                await self._population.assemble()
            try:
                while not self._scorer.is_last(state):
                    state, metrics, score = await self._round(state)
                    await self._record(recorder, state, metrics, score)
            finally:
                if self._recorded:
                    await asyncio.shield(self._recorded)
        except DivergedError as error:
            recorder.keep_last_good()
            raise self._explained(error) from None
        await compute(self._folder.save_model, state)
        await self._scorer.let_sites_compare(state)

    def _set_up(
        self,
        schema: DataSchema,
        factory: ModelFactory | None,
        method_file: MethodFile | None,
        device: torch.device,
    ) -> tuple[GlobalState, nn.Module]:
        """Everything that depends on the data's schema."""
        population, folder = self._population, self._folder
        choices = choices_for(population.experiment, schema)
        experiment = with_choices(population.experiment, choices)
        self._experiment = population.experiment = experiment
        folder.save_choices(experiment, choices.keys())
        self._method = make_method(experiment, method_file)
        model = build_model(experiment, schema, factory)
        if name := choices.get("model.name"):
            log.info("The model that suits this data is %s. Set model.name for another.", name)
        if isinstance(model, WholeModel) and not experiment.model.weights:
            model.head.load_state_dict(folder.head.weights())
        state, base = start_or_resume(experiment, schema, model, self._method, folder)
        folder.save_schema(schema)

        def make_model() -> nn.Module:
            another = build_model(experiment, schema, factory)
            another.load_state_dict(unpack(base), strict=False)
            return another.to(device)

        info, shape = folder.info(), mean_shape(experiment, schema, model)
        self._payloads = ModelPayloads(base, info.base)
        self._parameters = parameter_names(model) - {spec.name for spec in base.layout}
        self._pipeline = Pipeline(experiment, self._method, state.weights.layout, self._parameters)
        self._pool = (
            CentresPool(population, schema, folder)
            if experiment.shares_centres
            else MeansPool(population, shape, schema, folder.details)
        )
        self._scorer = Scorer(population, schema, self._payloads, make_model, not info.local)
        return state, model.to(device)

    async def _round(self, state: GlobalState) -> tuple[GlobalState, RoundMetrics, Score | None]:
        experiment, population, dispatcher = self._experiment, self._population, self._dispatcher
        started, number = time.perf_counter(), state.round + 1
        roster = population.roster()
        cohort = choose_cohort(experiment.seed, number, roster, experiment.clients_per_round)
        model = await dispatcher.compute(self._payloads.of, state.weights)
        pool = await self._pool.payloads_for(number, cohort, model)

        server: ServerContext | None = None
        messages: dict[str, Tensors] = {}
        if self._pipeline.method_aggregates or overrides(self._method, "message_for"):
            server, messages = await dispatcher.compute(self._consult_method, state, roster, cohort)
        phase = population.phase("train", number, cohort, not self._pipeline.needs_single_updates)

        def own_payloads(clients: Sequence[str]) -> list[Payload]:
            if server:  # a site that stands in has no message yet
                messages.update({c: self._message(c, server) for c in clients if c not in messages})
            return for_each("message", messages, clients) + for_each(
                "state", state.clients, clients
            )

        updates = await self._gather_updates(phase, state.weights, [*model, *pool], own_payloads)
        with dispatcher.meter.timing("aggregate"):
            after = await dispatcher.compute(self._aggregate, state, updates, server)

        metrics = RoundMetrics(
            round=number,
            loss=None if experiment.has_budget else updates.loss,
            seconds=0,
            clients=len(phase.done),
            participants=sorted(phase.done),
            workers=sorted(set(phase.done.values())),
        )
        after, score = await self._scorer.score(after, metrics)
        population.note_absences(cohort, metrics)
        metrics.seconds = round(time.perf_counter() - started, 6)
        return after, metrics, score

    async def _gather_updates(
        self, phase: Phase, weights: FlatTensors, payloads: Sequence[Payload], own: OwnPayloads
    ) -> Updates:
        if masking := self._pipeline.masking:
            total = await self._population.sums.average(phase, masking.words, payloads, own)
            return MaskedUpdates(masking, weights, total.tensors)
        experiment = self._experiment
        cap, keeps_state = most_weight(experiment, phase.records), not experiment.is_sites_run
        updates = UpdateCollector(self._pipeline, weights, cap, keeps_state)
        await self._dispatcher.gather(phase, updates, payloads, own)
        return updates

    def _consult_method(
        self, state: GlobalState, roster: Mapping[str, int], cohort: Sequence[str]
    ) -> tuple[ServerContext, dict[str, Tensors]]:
        """What the method sees of this round, and its message for each client."""
        experiment, number, weights = self._experiment, state.round + 1, unpack(state.weights)
        server = ServerContext(
            round=number,
            lr=experiment.train.lr_in(number, experiment.rounds),
            records=roster,
            parameters={name: own for name, own in weights.items() if name in self._parameters},
            state={name: own.clone() for name, own in state.server.items()},  # it is being stored
        )
        return server, {client: self._message(client, server) for client in cohort}

    def _message(self, client: str, server: ServerContext) -> Tensors:
        return as_tensors(self._method.message_for(client, server), "message_for", "its result")

    def _aggregate(
        self, state: GlobalState, updates: Updates, server: ServerContext | None
    ) -> GlobalState:
        aggregated = updates.result(server)
        kept = as_tensors(server.state, "aggregate", "server.state") if server else {}
        clients = {name: own for name, own in (state.clients | updates.states).items() if own}
        check_state_size(sum(t.nbytes for part in (kept, *clients.values()) for t in part.values()))
        state = replace(state, server=kept, clients=clients)
        return advance(state, aggregated, self._parameters, self._experiment.aggregate)

    async def _record(
        self, recorder: Recorder, state: GlobalState, metrics: RoundMetrics, score: Score | None
    ) -> None:
        """Start storing this round once the last is stored, so a crash costs little."""

        def stop_on_error(recorded: asyncio.Future[None]) -> None:
            if not recorded.cancelled() and (error := recorded.exception()):
                self._dispatcher.abort(error)

        if self._recorded:
            with self._dispatcher.meter.timing("record"):
                await asyncio.shield(self._recorded)
        self._dispatcher.meter.close_round(metrics)
        loop = asyncio.get_running_loop()
        self._recorded = loop.run_in_executor(
            self._recording, recorder.record, state, metrics, score
        )
        self._recorded.add_done_callback(stop_on_error)

    def _explained(self, error: DivergedError) -> DivergedError:
        text = str(error)
        if "likely cause" not in text:
            text += " " + likely_cause(self._experiment)
        if kept := self._folder.checkpoints.rounds():
            text += f" The last good checkpoint, of round {kept[-1]}, is kept."
        return DivergedError(text)
