"""A sites run's clients: each worker brings its own records, and may come late or return."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fedmix_common import limits
from fedmix_common.data.agreement import SiteDescription, agree_on_layout
from fedmix_common.data.files import read_labelled
from fedmix_common.data.histograms import HistogramRequest
from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.statistics_request import StatisticsRequest
from fedmix_common.errors import FedmixError, InputError, RefusedError, StorageError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.noisy import noisy_layout, noisy_total
from fedmix_common.pretrained.forms import FindBackbone, on_backbone, wanted_by
from fedmix_common.tensors.flat import Layout, MalformedError, Spec, arrange
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.population.adoption import BudgetWanted
from fedmix_server.population.base import Population
from fedmix_server.population.noisy_statistics import noisy_schema
from fedmix_server.population.roster import Roster
from fedmix_server.population.statistics import Summed, pooled_schema
from fedmix_server.rounds.fixed_phase import FixedPhase, MemberLost
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.rounds.sites_phase import SitesPhase
from fedmix_server.rounds.start import EnoughSites
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.workers.dispatcher import Dispatcher
from fedmix_server.workers.registry import Kind
from fedmix_server.workers.sums import Total
from fedmix_server.workers.worker import Worker

log = logging.getLogger("fedmix")
_TOO_LATE = (
    "This run has begun without a privacy budget, so a site with --epsilon cannot join it. Start "
    "a new run with privacy.epsilon, and another --out."
)


class SitesPopulation(Population):
    def __init__(
        self,
        experiment: Experiment,
        dispatcher: Dispatcher,
        folder: RunFolder,
        expected: int,
        find_backbone: FindBackbone,
    ) -> None:
        """Rounds begin when `expected` sites are there, or a quorum has waited long enough."""
        super().__init__(experiment, dispatcher)
        self._folder, self._schema = folder, folder.info().data_schema
        self._find_backbone = find_backbone
        self.backbone = self._schema.backbone if self._schema else None
        self._roster = Roster(folder, experiment.partition.clients)
        self._expected = expected
        self._descriptions: dict[Worker, SiteDescription] = {}  # until there is a schema
        self._marks: dict[Worker, pb.Marks] = {}
        self._budgets: dict[Worker, pb.Budget] = {}  # of sites that wait for the run to have one
        self._agreed: set[str] = set()  # the sites that the schema was made for
        self._compared: dict[str, str] = {}  # by name, the holdout of those whose units fit
        self._sent_means: dict[str, Worker | None] = {}  # by name, the connection that did

    async def agree(self) -> tuple[DataSchema, Subset | None]:
        experiment, dispatcher = self.experiment, self.dispatcher
        if self._schema is None:
            self._schema = await self._first_agreement()
            for worker in self._budgets.keys() & dispatcher.registry.present.values():
                dispatcher.dismiss(worker, RefusedError(_TOO_LATE))
            for worker in self._descriptions:
                self._offer_schema(worker)
            self._descriptions.clear()
        if experiment.data.path is None:
            return self._schema, None
        path = Path(experiment.data.path)
        return self._schema, await dispatcher.compute(read_labelled, path, experiment, self._schema)

    async def assemble(self) -> None:
        await self._wait_for_sites(lambda: self.dispatcher.registry.ready)

    def roster(self) -> dict[str, int]:
        if self.experiment.needs_every_site:
            return {name: entry.records for name, entry in self._roster.sites.items()}
        return self.dispatcher.registry.ready

    def phase(
        self, kind: Kind, round_number: int, clients: Sequence[str], batched: bool = True
    ) -> Phase:
        experiment, roster = self.experiment, self.roster()
        records = {client: roster[client] for client in clients if client in roster}
        quorum = min(experiment.sites.quorum, experiment.clients_per_round)
        needs_all = experiment.needs_every_site and kind != "compare"  # the model is done by then
        return SitesPhase(
            self.dispatcher.registry,
            kind,
            round_number,
            records,
            quorum=None if needs_all else quorum if kind == "train" else 0,
            deadline=experiment.sites.deadline,
            expected=experiment.partition.clients,
        )

    def means_due(self) -> list[str]:
        """A site that has reconnected is asked again, since its release may be a new one."""
        present, idle = self.dispatcher.registry.present, self.dispatcher.registry.idle
        sites = self.roster() if self.experiment.needs_every_site else idle
        return [
            site
            for site in sites
            if site not in self._sent_means
            or (site in idle and self._sent_means[site] is not present[site])
        ]

    def on_means(self, clients: Collection[str]) -> None:
        self._sent_means |= {site: self.dispatcher.registry.present.get(site) for site in clients}

    def scorers(self) -> list[str]:
        roster = self.roster()
        sites = roster if self.experiment.needs_every_site else self.dispatcher.registry.idle
        return [site for site in sites if site in self._roster.scored]

    def note_absences(self, cohort: Sequence[str], metrics: RoundMetrics) -> None:
        sites = self._roster.sites.keys()
        drawn_from_all = len(cohort) == self.experiment.clients_per_round < len(sites)
        wanted = {*cohort, *sites - self.roster().keys()} if drawn_from_all else sites
        metrics.absent = sorted(wanted - set(metrics.participants))
        metrics.unjoined = self._roster.vacancies
        if self.experiment.is_evaluated(metrics.round):
            metrics.unscored = sorted(sites - metrics.sites.keys())

    def on_description(self, worker: Worker, description: str, marks: pb.Marks) -> None:
        try:
            described = SiteDescription.model_validate_json(description)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise MalformedError(f"its description is not valid: {problem}") from None
        self._marks = {w: each for w, each in self._marks.items() if w in self.dispatcher.registry}
        self._roster.check(worker.name, marks, {w.name: each for w, each in self._marks.items()})
        self._marks[worker] = marks
        if self._schema:
            self._offer_schema(worker)
        else:
            self._descriptions[worker] = described
            self.dispatcher.notify()

    def on_budget(self, worker: Worker, budget: pb.Budget) -> None:
        if self.experiment.has_budget:
            raise MalformedError("it asks for a privacy budget, which the run has")
        if self._schema:
            raise RefusedError(_TOO_LATE)
        self._budgets[worker] = budget
        self.dispatcher.notify()

    def check_ready(self, worker: Worker, ready: pb.Ready) -> None:
        if self._schema is None or worker not in self._marks:
            raise MalformedError("it claims to be ready before there is a schema")
        if not 0 < ready.records <= limits.SITE_RECORDS:
            raise MalformedError(
                f"it claims {ready.records:,} records, and a site may have "
                f"1 to {limits.SITE_RECORDS:,}"
            )
        try:
            self._roster.enrol(worker.name, ready.records, self._marks[worker])
        except StorageError as error:  # the coordinator's trouble, and not the site's
            self.dispatcher.abort(error)

    def on_setup_failure(self, worker: Worker, error: FedmixError) -> None:
        if self._descriptions.pop(worker, None) is None and worker.name in self._agreed:
            self._expected -= 1  # it is not coming soon, so a quorum need not wait

    async def _first_agreement(self) -> DataSchema:
        dispatcher = self.dispatcher
        while True:
            layout, described = await self._first_layout()
            # First, so that no sum is opened for a run that cannot get its model.
            takes = wanted_by(described.values(), self.experiment)
            self.backbone = await dispatcher.compute(self._find_backbone, takes)
            try:
                layout = on_backbone(layout, self.backbone, tuned=False)
                schema = await self._with_statistics(layout, described)
            except MemberLost as lost:
                worker = next(worker for worker in described if worker.name == lost.site)
                if lost.error and worker in dispatcher.registry:
                    dispatcher.dismiss(worker, lost.error, is_own_doing=True)
            except InputError:
                self._folder.update(statistics_of=[])  # the owners may go on without a site
                raise
            else:
                self._agreed = {worker.name for worker in described}
                self._expected = len(described)  # the rest have had their time
                return on_backbone(schema, self.backbone, tuned=self.experiment.model.is_tuned)

    async def _first_layout(self) -> tuple[DataSchema, dict[Worker, SiteDescription]]:
        """One site that differs from all others is sent away to mend its files, and awaited."""
        experiment, dispatcher = self.experiment, self.dispatcher
        while True:
            await self._wait_for_sites(lambda: {*self._described(), *self._wanting_budgets()})
            if budgets := self._wanting_budgets():
                (wanted := BudgetWanted(budgets)).applied_to(experiment)  # or it says why not
                raise wanted
            await dispatcher.wait_for(self._absent_members)
            described, by_worker = self._described(), dict(self._descriptions)
            if len(described) < experiment.sites.quorum:
                continue
            try:
                return await dispatcher.compute(agree_on_layout, described, experiment), by_worker
            except InputError as conflict:
                if not (odd := await dispatcher.compute(_odd_one_out, described, experiment)):
                    raise
                log.warning("%s is turned away: %s", odd, conflict)
                if worker := dispatcher.registry.present.get(odd):
                    dispatcher.dismiss(worker, conflict)

    def _absent_members(self) -> str | None:
        """Once a sum of statistics may have been opened, its sites will join no other."""
        if absent := set(self._folder.info().statistics_of).difference(self._described()):
            return (
                f"{listed(absent)} to return, since the sites' statistics were summed together. "
                "To go on with other sites, start a new run with another --out"
            )
        return None

    async def _with_statistics(
        self, layout: DataSchema, described: dict[Worker, SiteDescription]
    ) -> DataSchema:
        experiment, registry = self.experiment, self.dispatcher.registry
        earlier = self._folder.info().statistics_of
        workers = [worker for worker in described if worker.name in earlier or not earlier]
        holdouts = {w.name: self._marks[w].holdout for w in workers if w in self._marks}
        patience = None if experiment.needs_every_site else experiment.sites.deadline

        async def total_of(request: StatisticsRequest | HistogramRequest, form: Layout) -> Total:
            total = await self.sums.add_up(
                FixedPhase(registry, "statistics", 0, workers, patience),
                form,
                request.model_dump_json(),
                on_opening=lambda members: self._folder.update(statistics_of=sorted(members)),
            )
            self._compared = {name: holdouts[name] for name in total.records}
            return total

        async def count(request: HistogramRequest) -> tuple[np.ndarray, float]:
            shape = len(request.edges), len(request.edges[0]) - 1
            if not (total := await total_of(request, noisy_layout(shape))).tensors:
                raise InputError(f"{listed(total.left_out)} are too few for their --min-sites.")
            return noisy_total(total.tensors)

        async def add_up(request: StatisticsRequest) -> Summed:
            shapes = request.shapes(experiment)
            form = arrange(Spec(name, "int64", shape) for name, shape in shapes.items())
            total = await total_of(request, form)
            zeros = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
            arrays = zeros | {name: tensor.numpy() for name, tensor in total.tensors.items()}
            return Summed(arrays, total.records, total.left_out)

        if experiment.has_budget:
            records = sum(described[worker].records for worker in workers)
            return await noisy_schema(layout, records, experiment, count)
        sites = {worker.name: description for worker, description in described.items()}
        return await pooled_schema(layout, sites, experiment, add_up)

    def _wanting_budgets(self) -> dict[str, pb.Budget]:
        return {w.name: each for w, each in self._budgets.items() if w in self.dispatcher.registry}

    def _described(self) -> dict[str, SiteDescription]:
        registry = self.dispatcher.registry
        self._descriptions = {w: each for w, each in self._descriptions.items() if w in registry}
        return {worker.name: description for worker, description in self._descriptions.items()}

    async def _wait_for_sites(self, present: Callable[[], Collection[str]]) -> None:
        rules = self.experiment.sites
        start = EnoughSites(
            self.dispatcher.registry,
            present,
            self._roster.sites,
            size=self.experiment.partition.clients,
            quorum=rules.quorum,
            patience=rules.deadline,
        )
        await self.dispatcher.wait_for(lambda: start.obstacle(self._expected))

    def _offer_schema(self, worker: Worker) -> None:
        assert self._schema
        if worker not in self.dispatcher.registry:
            return
        entry, holdout = self._roster.sites.get(worker.name), self._marks[worker].holdout
        is_unchanged = entry and entry.holdout in (None, holdout)
        is_late = not is_unchanged and self._compared.get(worker.name) != holdout
        schema = self._schema.model_dump_json()
        self.dispatcher.audit.sent("schema", schema.encode(), site=worker.name)
        worker.send(pb.CoordinatorMessage(schema=schema, is_late=is_late))


def _odd_one_out(described: dict[str, SiteDescription], experiment: Experiment) -> str | None:
    """The only site without which the others, two at least, agree."""
    suspects = []
    for site in described if len(described) > 2 else ():
        with suppress(InputError):
            agree_on_layout(
                {name: each for name, each in described.items() if name != site}, experiment
            )
            suspects.append(site)
    return suspects[0] if len(suspects) == 1 else None
