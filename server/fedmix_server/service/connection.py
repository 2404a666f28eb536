"""Reads one worker's stream and passes what it says to the dispatcher."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fedmix_common.errors import FedmixError
from fedmix_common.tensors.flat import MalformedError, size_of
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import bare_chunk, read_layout, receive_tensors
from fedmix_common.wire.errors import printable, remote_error
from fedmix_server.population.base import Population
from fedmix_server.service.budget import UploadBudget
from fedmix_server.workers.payloads import backbone_payload
from fedmix_server.workers.worker import Worker

log = logging.getLogger("fedmix")

# A live worker that stalls holds room that others wait for. A link of 2 kB/s still passes.
_CHUNK_SECONDS = 300.0


class _StreamEnded(Exception):
    """A link that breaks in an upload is a worker that left, not one that failed."""


class Connection:
    def __init__(
        self,
        worker: Worker,
        read: Callable[[], Awaitable[pb.WorkerMessage | None]],
        population: Population,
        budget: UploadBudget,
        on_ready: Callable[[Worker, pb.Ready], None],
    ) -> None:
        self.messages_heard = 0
        self._worker = worker
        self._read = read
        self._population = population
        self._dispatcher = population.dispatcher
        self._budget = budget
        self._on_ready = on_ready
        self._unread: pb.WorkerMessage | None = None
        self._has_described = False

    async def listen(self) -> None:
        """Return when the worker closes its stream."""
        worker, dispatcher = self._worker, self._dispatcher
        while message := self._unread or await self._read():
            self._unread = None
            self.messages_heard += 1
            if worker not in dispatcher.registry or dispatcher.farewell:
                continue
            try:
                await self._handle(message)
            except _StreamEnded:
                return
            except FedmixError as error:
                log.warning("%s is turned away: %s", worker.name, error)
                self._population.on_setup_failure(worker, error)
                dispatcher.dismiss(worker, type(error)(f"The coordinator refused: {error}"))

    async def _handle(self, message: pb.WorkerMessage) -> None:
        is_preparing = self._worker.name in self._dispatcher.registry.preparing
        match message.WhichOneof("body"):
            case "description" if is_preparing and not self._has_described:
                self._has_described = True
                self._population.on_description(self._worker, message.description, message.marks)
            case "wants_budget" if is_preparing and not self._has_described:
                self._has_described = True
                self._population.on_budget(self._worker, message.wants_budget)
            case "wants_backbone" if is_preparing and (backbone := self._population.backbone):
                payload = await asyncio.to_thread(backbone_payload, backbone.digest)
                self._dispatcher.send_payload(self._worker, payload, 0)
            case "ready" if is_preparing:
                self._population.check_ready(self._worker, message.ready)
                self._on_ready(self._worker, message.ready)
            case "result":
                await self._take_result(message.result, message.chunk)
            case "failure":
                self._take_failure(message.failure)
            case None:
                pass  # a pulse, or a chunk of a result that was not wanted
            case other:
                raise MalformedError(f"it sent {other} out of turn")

    async def _take_result(self, result: pb.Result, chunk: bytes) -> None:
        dispatcher = self._dispatcher
        if not (attempt := dispatcher.attempt_of(self._worker, result.id)):
            log.warning(
                "%s: its result was rejected: it is stale, for round %d, attempt %d.",
                *(self._worker.name, result.id.round, result.id.attempt),
            )
            return
        try:
            layouts = {header.name: read_layout(header) for header in result.payloads}
            if len(layouts) < len(result.payloads):
                raise MalformedError("a payload is listed twice")
            if dispatcher.expects(attempt, result, layouts):
                async with self._budget.room_for(sum(map(size_of, layouts.values()))):
                    payloads = {}
                    for name, layout in layouts.items():
                        payloads[name] = await receive_tensors(layout, self._next_chunk, chunk)
                        chunk = b""
                    await dispatcher.deliver(attempt, result, payloads)
        except FedmixError as error:
            dispatcher.reject(attempt, type(error)(printable(str(error))))

    async def _next_chunk(self) -> bytes:
        try:
            async with asyncio.timeout(_CHUNK_SECONDS):
                message = await self._read()
        except TimeoutError:
            raise MalformedError(f"the stream stalled for {_CHUNK_SECONDS:g} s") from None
        if message is None:
            raise _StreamEnded
        if not (chunk := bare_chunk(message)):
            self._unread = message
        return chunk

    def _take_failure(self, failure: pb.Failure) -> None:
        worker, error = self._worker, remote_error(failure)
        if not failure.HasField("id"):
            log.warning("%s could not start: %s", worker.name, error)
            self._population.on_setup_failure(worker, error)
            self._dispatcher.dismiss(worker, error, is_own_doing=True)
        elif attempt := self._dispatcher.attempt_of(worker, failure.id):
            self._dispatcher.fail(attempt, error)
