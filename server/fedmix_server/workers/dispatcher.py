"""The connected workers as one team: hands out a stage's tasks and takes in the results.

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

from fedmix_common.errors import ConflictError, FedmixError, RefusedError
from fedmix_common.tensors.flat import FlatTensors, Layout
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.progress.meter import Meter
from fedmix_server.rounds.collectors import Collector
from fedmix_server.rounds.phase import Phase
from fedmix_server.workers.members import Members, Payload, Worker, finish_message
from fedmix_server.workers.registry import Attempt, WorkerRegistry
from fedmix_server.workers.waiting import WaitNotice

log = logging.getLogger("fedmix")
P = ParamSpec("P")
T = TypeVar("T")

_TICK = 0.25  # how often deadlines and revoked invites are looked at
_KINDS = {"means": pb.Task.MEANS, "train": pb.Task.TRAIN, "evaluate": pb.Task.EVALUATE}
_PRODUCTS = {"means": "means", "train": "update", "evaluate": "score"}


@dataclass(frozen=True)
class _Delivery:
    attempt: Attempt
    result: pb.Result
    flat: FlatTensors
    handled: asyncio.Event


class Dispatcher:
    def __init__(self, run_id: str, members: Members, executor: Executor) -> None:
        self.members = members
        self.registry = WorkerRegistry(time.monotonic)
        self.farewell: pb.CoordinatorMessage | None = None  # set once the run is over
        self.revoked: set[str] = set()  # sites whose invites have ended
        self.waiting_for: str | None = None
        self.meter = Meter()
        self._run_id = run_id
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

    def join(self, name: str, hello: pb.Hello, token_digest: str) -> Worker:
        if older := self.members.present.get(name):
            self.dismiss(older, ConflictError(f"A newer connection has taken the name {name!r}."))
        self.revoked.discard(name)
        self.registry.join(name)
        self.notify()
        return self.members.add(name, hello, token_digest)

    def leave(self, member: Worker) -> None:
        if member in self.members:
            self.members.remove(member)
            self.registry.leave(member.name)
            self.notify()

    def dismiss(self, member: Worker, error: FedmixError) -> None:
        member.send(finish_message(error))
        self.leave(member)

    def mark_ready(self, member: Worker, records: int, *, restarted: bool) -> None:
        self.registry.mark_ready(member.name, records)
        if restarted and self._phase:
            self._phase.failures.pop(member.name, None)
        self.notify()

    def attempt_of(self, member: Worker, task: pb.TaskId) -> Attempt | None:
        """The member's running attempt, if that is what `task` names."""
        attempt = self.registry.running.get(member.name) if member in self.members else None
        return attempt if attempt and self._task_id(attempt) == task else None

    def expects(self, attempt: Attempt, result: pb.Result, layout: Layout) -> bool:
        """Whether the result's bytes are worth reading. Raises if its header is unsound."""
        if self._collector and self._wants(attempt):
            self._collector.check(attempt, result, layout)
            return True
        self._release(attempt)
        return False

    async def deliver(self, attempt: Attempt, result: pb.Result, flat: FlatTensors) -> None:
        self.meter.count(_PRODUCTS[attempt.kind], len(flat.buffer))
        if not self._wants(attempt):
            self._release(attempt)
            return
        handled = asyncio.Event()
        self._deliveries.append(_Delivery(attempt, result, flat, handled))
        self.notify()
        await handled.wait()

    def reject(self, attempt: Attempt, error: FedmixError) -> None:
        product = _PRODUCTS[attempt.kind]
        self.fail(attempt, type(error)(f"its {product} was rejected: {error}."))

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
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
        shipments: Sequence[Payload],
        drift_for: Callable[[Attempt], FlatTensors] | None = None,
    ) -> None:
        """Run a stage until it closes. Its results end up in `collector`."""

        def step() -> str | None:
            if phase.obstacle() is None:
                return None
            self._cancel_unwanted()
            for attempt in phase.assign():
                own = [Payload("drift", drift_for(attempt))] if drift_for else []
                self._send_task(attempt, [*shipments, *own])
            return phase.obstacle()

        self._phase, self._collector = phase, collector
        try:
            with self.meter.timing(phase.kind):
                await self.wait_for(step)
        finally:
            self._phase = self._collector = None
            self._cancel_unwanted()
            while self._deliveries:
                self._deliveries.popleft().handled.set()

    def say_farewell(self, error: FedmixError | None) -> None:
        self.farewell = finish_message(error)
        for member in self.members.present.values():
            member.send(self.farewell)

    async def _take(self, delivery: _Delivery) -> None:
        attempt = delivery.attempt
        if not (self._phase and self._collector and self._wants(attempt)):
            self._release(attempt)
            return
        try:
            await self.compute(self._collector.add, attempt, delivery.result, delivery.flat)
        except FedmixError as error:
            self.reject(attempt, error)
        else:
            self._phase.complete(attempt)

    def _wants(self, attempt: Attempt) -> bool:
        return bool(self._phase and self._phase.wants(attempt))

    def _release(self, attempt: Attempt) -> None:
        self.registry.release(attempt)
        self.notify()

    def _send_task(self, attempt: Attempt, shipments: Sequence[Payload]) -> None:
        member = self.members.present[attempt.worker]
        for shipment in shipments:
            self.meter.count(shipment.kind, member.ship(shipment))
        task = pb.Task(
            id=self._task_id(attempt),
            kind=_KINDS[attempt.kind],
            clients=attempt.clients,
            host_workers=self.members.neighbours(member),
        )
        member.send(pb.CoordinatorMessage(task=task))

    def _cancel_unwanted(self) -> None:
        for attempt in self.registry.running.values():
            member = self.members.present[attempt.worker]
            if member.cancelled != attempt.number and not self._wants(attempt):
                member.cancelled = attempt.number
                member.send(pb.CoordinatorMessage(cancel=self._task_id(attempt)))

    def _dismiss_revoked(self) -> None:
        if self.registry.clock() >= self._next_audit:
            self._next_audit = self.registry.clock() + _TICK
            for member in self.members.revoked():
                log.warning("%s is dismissed: its invite has ended.", member.name)
                self.revoked.add(member.name)
                self.dismiss(member, RefusedError("This invite has ended. Ask for a new one."))

    def _task_id(self, attempt: Attempt) -> pb.TaskId:
        return pb.TaskId(run=self._run_id, round=attempt.round, attempt=attempt.number)
