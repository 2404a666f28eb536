"""Hands out a phase's tasks to the connected workers, and takes in the results.

Connections only queue what they receive. One task, the caller of `gather`, acts on it, so no
result is ever half counted.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from fedmix_common.audit import AuditLog
from fedmix_common.errors import ConflictError, FedmixError, RefusedError
from fedmix_common.tensors.flat import FlatTensors, Layout
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.progress.meter import Meter
from fedmix_server.rounds.collectors import Collector
from fedmix_server.rounds.phase import Phase
from fedmix_server.trust.secrets import Secrets
from fedmix_server.workers.payloads import Payload
from fedmix_server.workers.registry import KINDS, Attempt, WorkerRegistry
from fedmix_server.workers.waiting import WaitNotice
from fedmix_server.workers.worker import Worker, finish_message

log = logging.getLogger("fedmix")
P = ParamSpec("P")
T = TypeVar("T")

_TICK = 0.25  # how often deadlines and revoked invites are looked at
OwnPayloads = Callable[[Sequence[str]], list[Payload]]  # for a task's clients alone


@dataclass(frozen=True)
class _Delivery:
    attempt: Attempt
    result: pb.Result
    payloads: dict[str, FlatTensors]
    handled: asyncio.Event


class Dispatcher:
    def __init__(self, run_id: str, secrets: Secrets, executor: Executor, audit: AuditLog) -> None:
        self.audit = audit
        self._secrets = secrets
        self.registry = WorkerRegistry(time.monotonic)
        self.farewell: pb.CoordinatorMessage | None = None  # set once the run is over
        self.revoked: set[str] = set()  # sites whose invites have ended
        self.waiting_for: str | None = None
        self.meter = Meter()
        self.run_id = run_id
        self._executor = executor
        self._phase: Phase | None = None
        self._collector: Collector | None = None
        self._deliveries: deque[_Delivery] = deque()
        self._changed = asyncio.Event()
        self._fatal: BaseException | None = None
        self._next_audit = 0.0

    async def compute(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Tensor work stays off the event loop."""
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))

    def notify(self) -> None:
        self._changed.set()

    def abort(self, error: BaseException) -> None:
        self._fatal = self._fatal or error
        self.notify()

    def join(self, worker: Worker) -> None:
        if older := self.registry.present.get(worker.name):
            taken = ConflictError(f"A newer connection has taken the name {worker.name!r}.")
            self.dismiss(older, taken)
        self.revoked.discard(worker.name)
        self.registry.join(worker)
        self.notify()

    def leave(self, worker: Worker) -> None:
        if worker in self.registry:
            self.audit.record("left", site=worker.name)
            self.registry.leave(worker.name)
            self.notify()

    def dismiss(self, worker: Worker, error: FedmixError, *, is_own_doing: bool = False) -> None:
        who = {"by" if is_own_doing else "site": worker.name}
        self.audit.record("refused", **who, reason=str(error))
        worker.send(finish_message(error))
        self.leave(worker)

    def mark_ready(self, worker: Worker, records: int, *, restarted: bool) -> None:
        self.registry.mark_ready(worker.name, records)
        if restarted and self._phase:
            self._phase.failures.pop(worker.name, None)
        self.notify()

    def attempt_of(self, worker: Worker, task: pb.TaskId) -> Attempt | None:
        """The worker's running attempt, if that is what `task` names."""
        attempt = self.registry.running.get(worker.name) if worker in self.registry else None
        return attempt if attempt and self._task_id(attempt) == task else None

    def expects(self, attempt: Attempt, result: pb.Result, layouts: dict[str, Layout]) -> bool:
        """Whether the result's bytes are worth reading. Raises if its header is unsound."""
        if self._collector and self._wants(attempt):
            self._collector.check(attempt, result, layouts)
            return True
        self._release(attempt)
        return False

    async def deliver(
        self, attempt: Attempt, result: pb.Result, payloads: dict[str, FlatTensors]
    ) -> None:
        for name, flat in payloads.items():
            self.meter.count(name, len(flat.buffer))
        if not self._wants(attempt):
            self._release(attempt)
            return
        handled = asyncio.Event()
        self._deliveries.append(_Delivery(attempt, result, payloads, handled))
        self.notify()
        await handled.wait()

    def reject(self, attempt: Attempt, error: FedmixError) -> None:
        product = KINDS[attempt.kind].product
        self.fail(attempt, type(error)(f"its {product} was rejected: {error}."))

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        if isinstance(error, RefusedError):
            self.audit.record("refused", by=attempt.worker, round=attempt.round, reason=str(error))
        if self._phase and self._wants(attempt):
            log.warning("%s, round %d: %s", attempt.worker, attempt.round, error)
            self._phase.fail(attempt, error)
        self._release(attempt)

    async def wait_for(self, obstacle: Callable[[], str | None]) -> None:
        """Return when `obstacle` names nothing more to wait for."""
        notice = WaitNotice(self.registry.clock)
        while True:
            self._changed.clear()
            while self._deliveries:
                await self._take(self._deliveries[0])
                self._deliveries.popleft().handled.set()
            if self._fatal:
                raise self._fatal
            self._dismiss_revoked()
            self.waiting_for = obstacle()
            if self.waiting_for is None:
                return
            notice.update(self.waiting_for)
            tick = asyncio.get_running_loop().call_later(_TICK, self.notify)
            await self._changed.wait()
            tick.cancel()

    async def gather(
        self,
        phase: Phase,
        collector: Collector,
        payloads: Sequence[Payload],
        own: OwnPayloads = lambda clients: [],
        *,
        details: pb.Task | None = None,
        timed_as: str | None = None,
    ) -> None:
        """Run a phase until it closes. Its results end up in `collector`.

        `details` has the fields that all of its tasks have in common.
        """

        def step() -> str | None:
            if phase.obstacle() is None:
                return None
            self._cancel_unwanted()
            for attempt in phase.assign():
                self._send_task(attempt, [*payloads, *own(attempt.clients)], details)
            return phase.obstacle()

        if self.audit.path and payloads:
            await self.compute(lambda: [payload.sha256 for payload in payloads])
        self._phase, self._collector = phase, collector
        try:
            with self.meter.timing(timed_as or phase.kind):
                await self.wait_for(step)
        finally:
            self._phase = self._collector = None
            self._cancel_unwanted()
            while self._deliveries:
                self._deliveries.popleft().handled.set()

    def send_payload(self, worker: Worker, payload: Payload, round_number: int) -> None:
        self.meter.count(payload.name, size := worker.send_payload(payload))
        if size and self.audit.path:
            audit = self.audit.about(site=worker.name, round=round_number)
            audit.record("sent", what=payload.name, bytes=size, sha256=payload.sha256)

    def say_farewell(self, error: FedmixError | None) -> None:
        self.farewell = finish_message(error)
        for worker in self.registry.present.values():
            worker.send(self.farewell)

    async def _take(self, delivery: _Delivery) -> None:
        attempt = delivery.attempt
        if not (self._phase and self._collector and self._wants(attempt)):
            self._release(attempt)
            return
        try:
            await self.compute(self._collector.add, attempt, delivery.result, delivery.payloads)
        except FedmixError as error:
            self.reject(attempt, error)
        else:
            self._phase.complete(attempt)

    def _wants(self, attempt: Attempt) -> bool:
        return bool(self._phase and self._phase.wants(attempt))

    def _release(self, attempt: Attempt) -> None:
        self.registry.release(attempt)
        self.notify()

    def _send_task(
        self, attempt: Attempt, payloads: Sequence[Payload], details: pb.Task | None
    ) -> None:
        worker = self.registry.present[attempt.worker]
        for payload in payloads:
            self.send_payload(worker, payload, attempt.round)
        task = pb.Task(
            id=self._task_id(attempt),
            kind=KINDS[attempt.kind].code,
            clients=attempt.clients,
            host_workers=self.registry.neighbours(worker),
            payloads=[payload.name for payload in payloads],
            base=next((payload.id for payload in payloads if payload.name == "base"), ""),
        )
        if details:
            task.MergeFrom(details)
        worker.send(pb.CoordinatorMessage(task=task))

    def _cancel_unwanted(self) -> None:
        for attempt in self.registry.running.values():
            worker = self.registry.present[attempt.worker]
            if worker.cancelled != attempt.number and not self._wants(attempt):
                worker.cancelled = attempt.number
                worker.send(pb.CoordinatorMessage(cancel=self._task_id(attempt)))

    def _dismiss_revoked(self) -> None:
        if self.registry.clock() >= self._next_audit:
            self._next_audit = self.registry.clock() + _TICK
            grants = self._secrets.grants()
            ended = [w for w in self.registry.present.values() if w.token_digest not in grants]
            for worker in ended:
                log.warning("%s is dismissed: its invite has ended.", worker.name)
                self.revoked.add(worker.name)
                self.dismiss(worker, RefusedError("This invite has ended. Ask for a new one."))

    def _task_id(self, attempt: Attempt) -> pb.TaskId:
        return pb.TaskId(run=self.run_id, round=attempt.round, attempt=attempt.number)
