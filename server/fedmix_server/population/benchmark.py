"""A benchmark run's clients: subsets of one data set, which any worker can train."""

from collections.abc import Collection, Sequence

from fedmix_common import limits
from fedmix_common.data.records import Benchmark, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError, InputError, WorkerError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.population.base import Population
from fedmix_server.rounds.benchmark_phase import BenchmarkPhase
from fedmix_server.rounds.phase import Phase
from fedmix_server.rounds.start import SettledWorkers
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.workers.dispatcher import Dispatcher
from fedmix_server.workers.registry import Kind
from fedmix_server.workers.worker import Worker

_RETRY_SECONDS = 20.0  # time for a sound worker to turn up after all others failed to start
_CLIENTS_WITH_STATE = 32  # in a task, since the names of all their tensors must fit one message


class BenchmarkPopulation(Population):
    def __init__(
        self, experiment: Experiment, dispatcher: Dispatcher, benchmark: Benchmark, settle: float
    ) -> None:
        super().__init__(experiment, dispatcher)
        self._benchmark, self.validation = benchmark, benchmark.validation
        self.backbone = benchmark.schema.backbone
        self._records = {client: len(subset) for client, subset in benchmark.clients.items()}
        self._means_due = list(self._records)
        may_keep_state = experiment.method.is_custom or experiment.method.name == "alone"
        self._task_clients = _CLIENTS_WITH_STATE if may_keep_state else limits.TASK_CLIENTS
        self._settled = SettledWorkers(dispatcher.registry, settle)
        self._setup_error: WorkerError | None = None
        self._give_up_at = 0.0

    async def agree(self) -> tuple[DataSchema, Subset | None]:
        return self._benchmark.schema, self._benchmark.test

    async def assemble(self) -> None:
        registry = self.dispatcher.registry

        def obstacle() -> str | None:
            is_deserted = not registry.ready and not registry.preparing
            if self._setup_error and is_deserted and registry.clock() >= self._give_up_at:
                raise self._setup_error
            return self._settled.obstacle()

        await self.dispatcher.wait_for(obstacle)

    def roster(self) -> dict[str, int]:
        return self._records

    def phase(
        self, kind: Kind, round_number: int, clients: Sequence[str], batched: bool = True
    ) -> Phase:
        records = {client: self._records[client] for client in clients}
        most = _CLIENTS_WITH_STATE if kind == "fine-tune" else self._task_clients if batched else 1
        return BenchmarkPhase(self.dispatcher.registry, kind, round_number, records, most)

    def means_due(self) -> list[str]:
        return self._means_due

    def on_means(self, clients: Collection[str]) -> None:
        self._means_due = []

    def scorers(self) -> list[str]:
        return list(self._benchmark.held_out)

    def note_absences(self, cohort: Sequence[str], metrics: RoundMetrics) -> None:
        """No round closes without its whole cohort."""

    def on_description(self, worker: Worker, description: str, marks: pb.Marks) -> None:
        raise MalformedError("only sites describe their data")

    def check_ready(self, worker: Worker, ready: pb.Ready) -> None:
        if ready.fingerprint != self._benchmark.fingerprint:
            raise InputError(
                "This worker's data differs from the coordinator's. Give it the same files with "
                "--benchmark-data, and run the same version of fedmix on both."
            )

    def on_setup_failure(self, worker: Worker, error: FedmixError) -> None:
        self._setup_error = WorkerError(f"No worker could start. On {worker.name}: {error}")
        self._give_up_at = self.dispatcher.registry.clock() + _RETRY_SECONDS
