"""A sites run's clients: each worker brings its own records, and may come late or return."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedmix_common import limits
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.data.files import read_labelled
from fedmix_common.data.records import Share
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError, InputError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.bundle import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.federation import Federation
from fedmix_server.members import Member
from fedmix_server.population.base import Population
from fedmix_server.rounds.crew import Kind
from fedmix_server.rounds.sites_stage import SitesStage
from fedmix_server.rounds.stage import Stage
from fedmix_server.rounds.start import EnoughSites

log = logging.getLogger("fedmix")

_RETURN_SECONDS = 30.0  # for sites to reconnect after the coordinator restarts


class SitesPopulation(Population):
    def __init__(
        self, experiment: Experiment, federation: Federation, schema: DataSchema | None
    ) -> None:
        super().__init__(experiment, federation)
        self._schema = schema
        self._is_resumed = schema is not None
        self._expected = experiment.partition.clients
        self._descriptions: dict[Member, SiteDescription] = {}
        self._asked_for_means: dict[str, int] = {}  # by name, the connection that was asked

    async def agree(self) -> tuple[DataSchema, Share | None]:
        experiment, federation = self.experiment, self.federation
        if self._schema is None:
            self._schema = await self._first_agreement()
            for member in self._descriptions:
                self._send_schema(member, self._schema)
            self._descriptions.clear()
        if experiment.data.path is None:
            return self._schema, None
        path = Path(experiment.data.path)
        return self._schema, await federation.compute(read_labelled, path, experiment, self._schema)

    async def assemble(self) -> None:
        deadline = self.experiment.sites.deadline
        patience = min(deadline, _RETURN_SECONDS) if self._is_resumed else deadline
        await self._wait_for_sites(self.roster, patience)

    def roster(self) -> dict[str, int]:
        return self.federation.crew.ready

    def stage(self, kind: Kind, round_number: int, clients: Sequence[str]) -> Stage:
        roster = self.roster()
        return SitesStage(
            self.federation.crew,
            kind,
            round_number,
            {client: roster[client] for client in clients if client in roster},
            quorum=self.experiment.sites.quorum if kind == "train" else 0,
            deadline=self.experiment.sites.deadline,
            expected=self.experiment.partition.clients,
        )

    def means_due(self) -> list[str]:
        present = self.federation.members.present
        serials = {site: present[site].serial for site in self.federation.crew.idle}
        due = [site for site in serials if self._asked_for_means.get(site) != serials[site]]
        self._asked_for_means |= serials
        return due

    def on_description(self, member: Member, description: str, marks: pb.Marks) -> None:
        if self._schema:
            self._send_schema(member, self._schema)
            return
        try:
            self._descriptions[member] = SiteDescription.model_validate_json(description)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise MalformedError(f"its description is not valid: {problem}") from None
        self.federation.notify()

    def check_ready(self, member: Member, ready: pb.Ready) -> None:
        if self._schema is None:
            raise MalformedError("it claims to be ready before there is a schema")
        if not 0 < ready.records <= limits.SITE_RECORDS:
            raise MalformedError(
                f"it claims {ready.records:,} records, and a site may have "
                f"1 to {limits.SITE_RECORDS:,}"
            )

    def on_setup_failure(self, member: Member, error: FedmixError) -> None:
        if self._descriptions.pop(member, None) is None and self._schema and not self._is_resumed:
            self._expected -= 1  # it is not coming soon, so the others need not wait

    async def _first_agreement(self) -> DataSchema:
        """One site that differs from all others is sent away to mend its files, and awaited."""
        experiment, federation = self.experiment, self.federation
        while True:
            await self._wait_for_sites(self._described, experiment.sites.deadline)
            described = self._described()
            try:
                schema = await federation.compute(agree, described, experiment)
            except InputError as conflict:
                if not (odd := await federation.compute(_odd_one_out, described, experiment)):
                    raise
                log.warning("%s is turned away: %s", odd, conflict)
                if member := federation.members.present.get(odd):
                    federation.dismiss(member, conflict)
            else:
                self._expected = len(described)  # the rest have had their time
                return schema

    def _described(self) -> dict[str, SiteDescription]:
        members = self.federation.members
        self._descriptions = {m: d for m, d in self._descriptions.items() if m in members}
        return {member.name: description for member, description in self._descriptions.items()}

    async def _wait_for_sites(
        self, present: Callable[[], Collection[str]], patience: float
    ) -> None:
        start = EnoughSites(
            self.federation.crew.clock,
            present,
            quorum=self.experiment.sites.quorum,
            patience=patience,
        )
        await self.federation.wait_for(lambda: start.obstacle(self._expected))

    @staticmethod
    def _send_schema(member: Member, schema: DataSchema) -> None:
        member.send(pb.CoordinatorMessage(schema=schema.model_dump_json()))


def _odd_one_out(described: dict[str, SiteDescription], experiment: Experiment) -> str | None:
    """The only site without which the others, two at least, agree."""
    suspects = []
    for site in described if len(described) > 2 else ():
        with suppress(InputError):
            agree({name: each for name, each in described.items() if name != site}, experiment)
            suspects.append(site)
    return suspects[0] if len(suspects) == 1 else None
