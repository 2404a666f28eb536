"""One step of a round, such as training: who is given what, and when it may close."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping

from fedmix_common.errors import DivergedError, FedmixError, InputError, WorkerError
from fedmix_server.workers.registry import KINDS, Attempt, Kind, WorkerRegistry


class Phase(ABC):
    def __init__(
        self, registry: WorkerRegistry, kind: Kind, round_number: int, records: Mapping[str, int]
    ):
        self.registry = registry
        self.kind = kind
        self.round = round_number
        self.records = dict(records)  # of each client whose result is wanted
        self.done: dict[str, str] = {}  # the worker that served each finished client
        self.failures: dict[str, FedmixError] = {}  # by worker, which gets no more work here
        self._attempts: set[int] = set()

    @abstractmethod
    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Idle workers, each with the clients that it should take now."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """What the phase waits for, or None if it may close. Raises if it never can."""

    def assign(self) -> list[Attempt]:
        attempts = [
            self.registry.start(
                self.kind, self.round, worker, clients, sum(self.records[c] for c in clients)
            )
            for worker, clients in list(self._plan())
        ]
        self._attempts.update(attempt.number for attempt in attempts)
        return attempts

    def wants(self, attempt: Attempt) -> bool:
        """Whether the attempt's result would count. No client ever counts twice."""
        return attempt.number in self._attempts and self.done.keys().isdisjoint(attempt.clients)

    def complete(self, attempt: Attempt) -> None:
        self.done |= dict.fromkeys(attempt.clients, attempt.worker)
        self.registry.release(attempt, finished=True)

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        self.failures[attempt.worker] = error
        self.registry.release(attempt)

    def withdraw(self, site: str, error: FedmixError | None) -> None:
        """Take back a result whose site has since left or failed. Only masked sums need to."""
        raise NotImplementedError

    def start_again(self, only: Collection[str] | None = None) -> None:
        """Take back every result. With `only`, the phase then needs exactly those sites."""
        self.done.clear()

    def patience(self) -> float | None:
        """How long to wait for a site that has a result, if the phase could do without it."""
        return None

    def _hopeless(self, summary: str) -> FedmixError:
        worker, error = min(self.failures.items())
        text = f"{self._title()} {summary}. On {worker}: {error}"
        for kind in (DivergedError, InputError):
            if all(isinstance(failure, kind) for failure in self.failures.values()):
                return kind(text)
        return WorkerError(text)

    def _title(self) -> str:
        work = KINDS[self.kind].title
        return f"{work} in round {self.round}" if self.round else work


def listed(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(heapq.nsmallest(most, names))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
