"""One step of a round, such as training: who is given what, and when it may close."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping

from fedmix_common import limits
from fedmix_common.errors import DivergedError, FedmixError, WorkerError
from fedmix_server.rounds.crew import Attempt, Crew, Kind


class Stage(ABC):
    def __init__(self, crew: Crew, kind: Kind, round_number: int, records: Mapping[str, int]):
        self.crew = crew
        self.kind = kind
        self.round = round_number
        self.records = dict(records)  # of each client whose result is wanted
        self.done: dict[str, str] = {}  # the worker that served each finished client
        self.failures: dict[str, FedmixError] = {}  # by worker, which gets no more work here

    @abstractmethod
    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Idle workers, each with the clients that it should take now."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """What the stage waits for, or None if it may close. Raises if it never can."""

    def assign(self) -> list[Attempt]:
        return [
            self.crew.start(
                self.kind, self.round, worker, clients, sum(self.records[c] for c in clients)
            )
            for worker, clients in list(self._plan())
        ]

    def wants(self, attempt: Attempt) -> bool:
        """Whether the attempt's result would count. No client ever counts twice."""
        is_ours = (attempt.kind, attempt.round) == (self.kind, self.round)
        return is_ours and self.done.keys().isdisjoint(attempt.clients)

    def complete(self, attempt: Attempt) -> None:
        self.done |= dict.fromkeys(attempt.clients, attempt.worker)
        self.crew.release(attempt, finished=True)

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        self.failures[attempt.worker] = error
        self.crew.release(attempt)

    def _hopeless(self, summary: str) -> FedmixError:
        worker, error = min(self.failures.items())
        diverged = all(isinstance(failure, DivergedError) for failure in self.failures.values())
        text = f"{self._title()} {summary}. On {worker}: {error}"
        return DivergedError(text) if diverged else WorkerError(text)

    def _title(self) -> str:
        work = {"means": "Making means", "train": "Training", "evaluate": "Evaluation"}[self.kind]
        return f"{work} in round {self.round}" if self.round else work


class BenchmarkStage(Stage):
    """Needs every client, from any worker. Late work is copied, so no slow worker is dropped."""

    def __init__(
        self, crew: Crew, kind: Kind, round_number: int, records: Mapping[str, int], batched: bool
    ) -> None:
        super().__init__(crew, kind, round_number, records)
        self._batched = batched

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        idle = [worker for worker in self.crew.idle if worker not in self.failures]
        if not idle:
            return
        covered = {
            client
            for attempt in self.crew.running.values()
            if self.wants(attempt) and not self.crew.is_overdue(attempt)
            for client in attempt.clients
        }
        pending = [c for c in self.records if c not in self.done and c not in covered]
        pending.sort(key=lambda client: -self.records[client])
        workers = len(self.crew.ready.keys() - self.failures.keys())
        batches = self._balance(pending, workers) if self._batched else [[c] for c in pending]
        for worker, batch in zip(idle, batches, strict=False):
            yield worker, tuple(batch[: limits.TASK_CLIENTS])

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
        if self.crew.ready.keys() - self.failures.keys():
            left, busy = len(self.records) - len(self.done), listed(self.crew.running)
            return f"{self._title().lower()}: {left} clients, on {busy}"
        if self.crew.preparing:
            return f"{listed(self.crew.preparing)} to load data"
        if self.crew.ready:
            raise self._hopeless("failed on every worker")
        return "a worker to join"


class SitesStage(Stage):
    """Closes with a quorum, once every site present has answered or the deadline has passed."""

    def __init__(
        self,
        crew: Crew,
        kind: Kind,
        round_number: int,
        records: Mapping[str, int],
        *,
        quorum: int,
        deadline: float,
        expected: int,
    ) -> None:
        super().__init__(crew, kind, round_number, records)
        self._quorum = quorum
        self._closes = crew.clock() + deadline
        self._expected = expected
        self._most = max(len(records), quorum)

    def _awaited(self) -> set[str]:
        return (self.records.keys() & self.crew.ready.keys()) - {*self.done, *self.failures}

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        shortfall = max(0, self._quorum - len(self.done) - len(self._awaited()))
        for stand_in in sorted(self.crew.ready.keys() - self.records.keys())[:shortfall]:
            self.records[stand_in] = 0
        for site in sorted(self._awaited() & self.crew.idle.keys()):
            self.records[site] = self.crew.ready[site]  # it may have come back with other data
            yield site, (site,)

    def obstacle(self) -> str | None:
        awaited = self._awaited()
        if len(self.done) >= self._quorum:
            is_over = len(self.done) >= self._most or self.crew.clock() >= self._closes
            return None if is_over or not awaited else self._waiting_for(awaited)
        if awaited:
            return self._waiting_for(awaited)
        present = self.crew.ready.keys() | self.crew.preparing
        if self.failures and present and present <= self.failures.keys():
            raise self._hopeless("failed at every site")
        if max(self._expected, len(present)) - len(self.failures) < self._quorum:
            raise self._hopeless(f"failed at too many sites for a quorum of {self._quorum}")
        return f"another site: {len(self.done)} of a quorum of {self._quorum} have answered"

    def _waiting_for(self, sites: Collection[str]) -> str:
        return f"{self._title().lower()} at {listed(sites)}"


def listed(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(heapq.nsmallest(most, names))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
