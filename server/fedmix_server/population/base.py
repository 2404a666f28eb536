"""What the coordinator needs to know about its clients, whichever kind they are."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from fedmix_common.data.backbone import Backbone
from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.rounds.phase import Phase
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.workers.dispatcher import Dispatcher
from fedmix_server.workers.registry import Kind
from fedmix_server.workers.sums import MaskedSums
from fedmix_server.workers.worker import Worker


class Population(ABC):
    def __init__(self, experiment: Experiment, dispatcher: Dispatcher) -> None:
        self.experiment = experiment
        self.dispatcher = dispatcher
        self.sums = MaskedSums(experiment, dispatcher)
        self.validation: Subset | None = None  # where the coordinator holds those records
        self.backbone: Backbone | None = None  # in a sites run, once there is a schema

    @abstractmethod
    async def agree(self) -> tuple[DataSchema, Subset | None]:
        """The run's schema, and the coordinator's own test set if it has one."""

    @abstractmethod
    async def assemble(self) -> None:
        """Wait until rounds may begin."""

    @abstractmethod
    def roster(self) -> dict[str, int]:
        """The clients that a cohort is drawn from, each with its number of records."""

    @abstractmethod
    def phase(
        self, kind: Kind, round_number: int, clients: Sequence[str], batched: bool = True
    ) -> Phase:
        """If it is `batched`, one task may be of several clients."""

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
    def on_description(self, worker: Worker, description: str, marks: pb.Marks) -> None: ...

    def on_budget(self, worker: Worker, budget: pb.Budget) -> None:
        raise MalformedError("only a site has a privacy budget")

    @abstractmethod
    def check_ready(self, worker: Worker, ready: pb.Ready) -> None:
        """Raise if the worker cannot serve this run."""

    @abstractmethod
    def on_setup_failure(self, worker: Worker, error: FedmixError) -> None: ...
