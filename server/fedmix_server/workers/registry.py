"""Which workers are present, and what each is doing."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.progress.status import Activity
from fedmix_server.workers.worker import Worker

Kind = Literal[
    "statistics",
    "means",
    "mean sums",
    "train",
    "validate",
    "evaluate",
    "fine-tune",
    "compare",
    "upload",
    "open",
]

_LEAST_PATIENCE = 10.0
_BLIND_PATIENCE = 600.0  # before any task of the kind has finished


class KindInfo(NamedTuple):
    code: "pb.Task.Kind"
    title: str  # of its phase
    activity: Activity  # of a worker that has such a task
    product: str


KINDS: dict[Kind, KindInfo] = {
    "means": KindInfo(pb.Task.MEANS, "Making means", "making means", "means"),
    "train": KindInfo(pb.Task.TRAIN, "Training", "training", "update"),
    "evaluate": KindInfo(pb.Task.EVALUATE, "Evaluation", "evaluating", "score"),
    "fine-tune": KindInfo(pb.Task.FINE_TUNE, "Fine-tuning", "fine-tuning", "score"),
    "compare": KindInfo(pb.Task.COMPARE, "The comparison with going alone", "training", "answer"),
    "statistics": KindInfo(pb.Task.STATISTICS, "Describing columns", "loading data", "offer"),
    "mean sums": KindInfo(pb.Task.MEAN_SUMS, "Making means", "making means", "offer"),
    "validate": KindInfo(pb.Task.VALIDATE, "Validation", "evaluating", "score"),
    "upload": KindInfo(pb.Task.UPLOAD, "The masked upload", "summing", "upload"),
    "open": KindInfo(pb.Task.OPEN, "Opening the sum", "summing", "seed"),
}


@dataclass(frozen=True, eq=False)
class Attempt:
    number: int
    kind: Kind
    round: int
    worker: str
    clients: tuple[str, ...]
    records: int
    started: float


class WorkerRegistry:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.present: dict[str, Worker] = {}
        self.preparing: set[str] = set()
        self.ready: dict[str, int] = {}  # a site's records, or 0 for a benchmark worker
        self.idle: dict[str, None] = {}  # longest idle first, so that every worker gets a turn
        self.running: dict[str, Attempt] = {}
        self._slots: dict[str, set[int]] = defaultdict(set)  # by host
        self._numbers = itertools.count(1)
        self._paces: dict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=32))

    def __contains__(self, worker: Worker) -> bool:
        return self.present.get(worker.name) is worker

    def join(self, worker: Worker) -> None:
        """It keeps its slot if that is free, and otherwise gets the lowest that is."""
        self.leave(worker.name)
        taken = self._slots[worker.host]
        slots = itertools.chain([worker.slot], itertools.count())
        worker.slot = next(slot for slot in slots if slot not in taken)
        taken.add(worker.slot)
        self.present[worker.name] = worker
        self.preparing.add(worker.name)

    def neighbours(self, worker: Worker) -> int:
        """How many workers share its machine, itself included."""
        return len(self._slots[worker.host])

    def mark_ready(self, worker: str, records: int = 0) -> None:
        self.preparing.remove(worker)
        self.ready[worker] = records
        if worker not in self.running:
            self.idle[worker] = None

    def leave(self, worker: str) -> None:
        if gone := self.present.pop(worker, None):
            self._slots[gone.host].remove(gone.slot)
        self.preparing.discard(worker)
        for table in (self.ready, self.idle, self.running):
            table.pop(worker, None)

    def start(
        self, kind: Kind, round_number: int, worker: str, clients: tuple[str, ...], records: int
    ) -> Attempt:
        self.idle.pop(worker, None)  # a site describes its columns before it is ready
        number = next(self._numbers)
        attempt = Attempt(number, kind, round_number, worker, clients, records, self.clock())
        self.running[worker] = attempt
        return attempt

    def release(self, attempt: Attempt, *, finished: bool = False) -> None:
        """Free the attempt's worker, unless it has left since."""
        if finished and attempt.records:
            self._paces[attempt.kind].append((self.clock() - attempt.started) / attempt.records)
        if self.running.get(attempt.worker) is attempt:
            del self.running[attempt.worker]
            if attempt.worker in self.ready:
                self.idle[attempt.worker] = None

    def is_overdue(self, attempt: Attempt) -> bool:
        """Whether it has taken three times as long as the slowest recent task would have."""
        waited = self.clock() - attempt.started
        if waited <= _LEAST_PATIENCE:
            return False
        paces = self._paces[attempt.kind]
        return waited > (3 * max(paces) * attempt.records if paces else _BLIND_PATIENCE)
