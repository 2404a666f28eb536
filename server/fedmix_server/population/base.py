"""What the coordinator needs to know about its clients, whichever kind they are."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from fedmix_common.data.records import Share
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError
from fedmix_common.experiment import Experiment
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.federation import Federation
from fedmix_server.members import Member
from fedmix_server.rounds.crew import Kind
from fedmix_server.rounds.stage import Stage
from fedmix_server.storage.metrics import RoundMetrics


class Population(ABC):
    def __init__(self, experiment: Experiment, federation: Federation) -> None:
        self.experiment = experiment
        self.federation = federation

    @abstractmethod
    async def agree(self) -> tuple[DataSchema, Share | None]:
        """The run's schema, and the coordinator's own test set if it has one."""

    @abstractmethod
    async def assemble(self) -> None:
        """Wait until rounds may begin."""

    @abstractmethod
    def roster(self) -> dict[str, int]:
        """The clients that a cohort is drawn from, each with its number of records."""

    @abstractmethod
    def stage(self, kind: Kind, round_number: int, clients: Sequence[str]) -> Stage: ...

    @abstractmethod
    def means_due(self) -> list[str]:
        """The clients to ask for their means."""

    @abstractmethod
    def on_means(self, clients: Collection[str]) -> None:
        """These have answered, so their means are no longer due."""

    @abstractmethod
    def scorers(self) -> list[str]:
        """The clients that score the model on held-out records of their own."""

    @abstractmethod
    def note_absences(self, cohort: Sequence[str], metrics: RoundMetrics) -> None: ...

    @abstractmethod
    def on_description(self, member: Member, description: str, marks: pb.Marks) -> None: ...

    @abstractmethod
    def check_ready(self, member: Member, ready: pb.Ready) -> None:
        """Raise if the worker cannot serve this run."""

    @abstractmethod
    def on_setup_failure(self, member: Member, error: FedmixError) -> None: ...
