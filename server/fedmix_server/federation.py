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
from fedmix_common.tensors.bundle import Bundle, Layout
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.collectors import Collector
from fedmix_server.members import Member, Members, Shipment, finish_message
from fedmix_server.progress.meter import Meter
from fedmix_server.rounds.crew import Attempt, Crew
from fedmix_server.rounds.stage import Stage
from fedmix_server.waiting import WaitNotice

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
    bundle: Bundle
    handled: asyncio.Event


class Federation:
    def __init__(self, run_id: str, members: Members, executor: Executor) -> None:
        self.members = members
        self.crew = Crew(time.monotonic)
        self.farewell: pb.CoordinatorMessage | None = None  # set once the run is over
        self.revoked: set[str] = set()  # sites whose invites have ended
        self.waiting_for: str | None = None
        self.meter = Meter()
        self._run_id = run_id
        self._executor = executor
        self._stage: Stage | None = None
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

    def join(self, name: str, hello: pb.Hello, token_digest: str) -> Member:
        if older := self.members.present.get(name):
            self.dismiss(older, ConflictError(f"A newer connection has taken the name {name!r}."))
        self.revoked.discard(name)
        self.crew.join(name)
        self.notify()
        return self.members.add(name, hello, token_digest)

    def leave(self, member: Member) -> None:
        if member in self.members:
            self.members.remove(member)
            self.crew.leave(member.name)
            self.notify()

    def dismiss(self, member: Member, error: FedmixError) -> None:
        member.send(finish_message(error))
        self.leave(member)

    def mark_ready(self, member: Member, records: int, *, restarted: bool) -> None:
        self.crew.mark_ready(member.name, records)
        if restarted and self._stage:
            self._stage.failures.pop(member.name, None)
        self.notify()

    def attempt_of(self, member: Member, task: pb.TaskId) -> Attempt | None:
        """The member's running attempt, if that is what `task` names."""
        attempt = self.crew.running.get(member.name) if member in self.members else None
        return attempt if attempt and self._task_id(attempt) == task else None

    def expects(self, attempt: Attempt, result: pb.Result, layout: Layout) -> bool:
        """Whether the result's bytes are worth reading. Raises if its header is unsound."""
        if self._collector and self._wants(attempt):
            self._collector.check(attempt, result, layout)
            return True
        self._release(attempt)
        return False

    async def deliver(self, attempt: Attempt, result: pb.Result, bundle: Bundle) -> None:
        self.meter.count(_PRODUCTS[attempt.kind], len(bundle.buffer))
        if not self._wants(attempt):
            self._release(attempt)
            return
        handled = asyncio.Event()
        self._deliveries.append(_Delivery(attempt, result, bundle, handled))
        self.notify()
        await handled.wait()

    def reject(self, attempt: Attempt, error: FedmixError) -> None:
        product = _PRODUCTS[attempt.kind]
        self.fail(attempt, type(error)(f"its {product} was rejected: {error}."))

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        if self._stage and self._wants(attempt):
            log.warning("%s, round %d: %s", attempt.worker, attempt.round, error)
            self._stage.fail(attempt, error)
        self._release(attempt)

    async def wait_for(self, obstacle: Callable[[], str | None]) -> None:
        """Return when `obstacle` names nothing more to wait for."""
        notice = WaitNotice(self.crew.clock)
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
        stage: Stage,
        collector: Collector,
        shipments: Sequence[Shipment],
        drift_for: Callable[[Attempt], Bundle] | None = None,
    ) -> None:
        """Run a stage until it closes. Its results end up in `collector`."""

        def step() -> str | None:
            if stage.obstacle() is None:
                return None
            self._cancel_unwanted()
            for attempt in stage.assign():
                own = [Shipment("drift", drift_for(attempt))] if drift_for else []
                self._send_task(attempt, [*shipments, *own])
            return stage.obstacle()

        self._stage, self._collector = stage, collector
        try:
            with self.meter.timing(stage.kind):
                await self.wait_for(step)
        finally:
            self._stage = self._collector = None
            self._cancel_unwanted()
            while self._deliveries:
                self._deliveries.popleft().handled.set()

    def say_farewell(self, error: FedmixError | None) -> None:
        self.farewell = finish_message(error)
        for member in self.members.present.values():
            member.send(self.farewell)

    async def _take(self, delivery: _Delivery) -> None:
        attempt = delivery.attempt
        if not (self._stage and self._collector and self._wants(attempt)):
            self._release(attempt)
            return
        try:
            await self.compute(self._collector.add, attempt, delivery.result, delivery.bundle)
        except FedmixError as error:
            self.reject(attempt, error)
        else:
            self._stage.complete(attempt)

    def _wants(self, attempt: Attempt) -> bool:
        return bool(self._stage and self._stage.wants(attempt))

    def _release(self, attempt: Attempt) -> None:
        self.crew.release(attempt)
        self.notify()

    def _send_task(self, attempt: Attempt, shipments: Sequence[Shipment]) -> None:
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
        for attempt in self.crew.running.values():
            member = self.members.present[attempt.worker]
            if member.cancelled != attempt.number and not self._wants(attempt):
                member.cancelled = attempt.number
                member.send(pb.CoordinatorMessage(cancel=self._task_id(attempt)))

    def _dismiss_revoked(self) -> None:
        if self.crew.clock() >= self._next_audit:
            self._next_audit = self.crew.clock() + _TICK
            for member in self.members.revoked():
                log.warning("%s is dismissed: its invite has ended.", member.name)
                self.revoked.add(member.name)
                self.dismiss(member, RefusedError("This invite has ended. Ask for a new one."))

    def _task_id(self, attempt: Attempt) -> pb.TaskId:
        return pb.TaskId(run=self._run_id, round=attempt.round, attempt=attempt.number)
