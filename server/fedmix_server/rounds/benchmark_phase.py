"""A phase of a benchmark run."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping

from fedmix_common.errors import FedmixError
from fedmix_common.memory import TRIES, is_out_of_memory
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.workers.registry import Attempt, Kind, WorkerRegistry

_PAUSE_SECONDS = 1.0


class BenchmarkPhase(Phase):
    """Needs every client, from any worker. Late work is copied, so no slow worker is dropped.

    A worker that ran out of memory tries again after a pause. Any other failure would only recur.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        kind: Kind,
        round_number: int,
        records: Mapping[str, int],
        most_clients: int,  # in one task
    ) -> None:
        super().__init__(registry, kind, round_number, records)
        self._most_clients = most_clients
        self._failed_tries: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        super().fail(attempt, error)
        self._failed_tries[attempt.worker] += 1
        if is_out_of_memory(error) and (tries := self._failed_tries[attempt.worker]) < TRIES:
            self._paused_until[attempt.worker] = self.registry.clock() + tries * _PAUSE_SECONDS

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for worker, until in list(self._paused_until.items()):
            if self.registry.clock() >= until:
                del self._paused_until[worker]
                self.failures.pop(worker, None)
        idle = [worker for worker in self.registry.idle if worker not in self.failures]
        if not idle:
            return
        covered = {
            client
            for attempt in self.registry.running.values()
            if self.wants(attempt) and not self.registry.is_overdue(attempt)
            for client in attempt.clients
        }
        pending = [c for c in self.records if c not in self.done and c not in covered]
        pending.sort(key=lambda client: -self.records[client])
        workers = len(self.registry.ready.keys() - self.failures.keys())
        is_batched = self._most_clients > 1
        batches = self._balance(pending, workers) if is_batched else [[c] for c in pending]
        for worker, batch in zip(idle, batches, strict=False):
            yield worker, tuple(batch[: self._most_clients])

    def _balance(self, largest_first: list[str], workers: int) -> list[list[str]]:
        batches: list[list[str]] = [[] for _ in range(min(workers, len(largest_first)))]
        loads = [(0, index) for index in range(len(batches))]
        for client in largest_first:
            load, index = loads[0]
            batches[index].append(client)
            heapq.heapreplace(loads, (load + self.records[client], index))
        return batches

    def obstacle(self) -> str | None:
        if len(self.done) == len(self.records):
            return None
        if self.registry.ready.keys() - self.failures.keys():
            left, busy = len(self.records) - len(self.done), listed(self.registry.running)
            return f"{self._title().lower()}: {left} clients, on {busy}"
        if paused := self._paused_until.keys() & self.registry.ready.keys():
            return f"{listed(paused)} to try again, after running out of memory"
        if self.registry.preparing:
            return f"{listed(self.registry.preparing)} to load data"
        if self.registry.ready:
            raise self._hopeless("failed on every worker")
        return "a worker to join"
