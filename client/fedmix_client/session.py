"""One connection to the coordinator: takes what is pushed, does it in order, and answers."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVarTuple

import grpc

from fedmix_client.audit_trail import AuditTrail
from fedmix_client.compute_thread import ComputeThread
from fedmix_common.errors import (
    DivergedError,
    FedmixError,
    MembershipError,
    RefusedError,
    WorkerError,
)
from fedmix_common.tensors.flat import FlatTensors, MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.channel import PULSE_SECONDS
from fedmix_common.wire.chunks import (
    bare_chunk,
    header_of,
    messages_of,
    read_layout,
    receive_tensors,
)
from fedmix_common.wire.errors import printable, remote_error

log = logging.getLogger("fedmix")
Call = grpc.aio.StreamStreamCall[pb.WorkerMessage, pb.CoordinatorMessage]
Ts = TypeVarTuple("Ts")

_MOST_QUEUED_JOBS = 8  # an honest coordinator waits for each answer
_ABOUT_DATA = (pb.Task.STATISTICS, pb.Task.MEANS, pb.Task.MEAN_SUMS)


class StreamEnded(Exception):
    """The coordinator went away without a word."""


class Session:
    def __init__(
        self, call: Call, hello: pb.Hello, thread: ComputeThread, trail: AuditTrail
    ) -> None:
        self.was_welcomed = False
        self.last_task: tuple[int, int] | None = None  # its round and kind
        self.seconds_at_rest = 0.0  # idle or computing, with the coordinator alive
        self._call = call
        self._writing = asyncio.Lock()
        self._hello = hello
        self._thread, self._trail = thread, trail
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._payloads: dict[str, FlatTensors] = {}
        self._backbones: asyncio.Queue[FlatTensors] = asyncio.Queue()
        self._withdrawn: dict[int, threading.Event] = {}  # by attempt

    async def run(self) -> None:
        """Return when the run has finished."""
        await self._write(pb.WorkerMessage(hello=self._hello))
        pulsing = asyncio.create_task(self._pulse())
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._work())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[1].done():  # it failed, so give its last message time to arrive
                await asyncio.wait(tasks[:1], timeout=5)
            errors = [task.exception() for task in reversed(tasks) if task.done()]
            if errors[0]:
                raise errors[0]
        finally:
            for task in (*tasks, pulsing):
                task.cancel()
            for withdrawn in self._withdrawn.values():
                withdrawn.set()

    async def _listen(self) -> None:
        while not (message := await self._read()).HasField("finish"):
            match message.WhichOneof("body"):
                case "welcome" if not self.was_welcomed:
                    self.was_welcomed = True
                    self._hello.slot = message.welcome.slot
                    log.info("Joined as %s.", printable(message.welcome.name, 80))
                    self._trail.joined(printable(message.welcome.name, 80))
                    self._queue(self._set_up, partial(self._thread.greet, message.welcome))
                case "schema" if self.was_welcomed and self._hello.site_key:
                    prepare = partial(self._thread.prepare, message.schema, message.is_late)
                    self._queue(self._set_up, prepare)
                case "payload":
                    await self._receive(message.payload, message.chunk)
                case "task" if self.was_welcomed:
                    task = message.task
                    self.last_task = (task.id.round, task.kind)
                    withdrawn = self._withdrawn[task.id.attempt] = threading.Event()
                    used = {n: own for n, own in self._payloads.items() if n in task.payloads}
                    self._queue(self._do, task, used, withdrawn)
                case "cancel":
                    self._withdrawn.get(message.cancel.attempt, threading.Event()).set()
                case None if not message.chunk:  # a pulse
                    if not self._writing.locked():
                        self.seconds_at_rest += PULSE_SECONDS
                case other:
                    raise MalformedError(f"The coordinator sent {other} out of turn.")
        if message.finish.exit_code:
            raise remote_error(message.finish)

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            await self._write(pb.WorkerMessage())

    async def _receive(self, header: pb.Payload, chunk: bytes) -> None:
        async def next_chunk() -> bytes:
            return bare_chunk(await self._read())

        self._payloads.pop(header.name, None)
        self._payloads[header.name] = await receive_tensors(read_layout(header), next_chunk, chunk)
        if header.name == "backbone" and self._backbones.empty():
            self._backbones.put_nowait(self._payloads.pop(header.name))

    def _queue(self, job: Callable[[*Ts], Awaitable[None]], *arguments: *Ts) -> None:
        if self._jobs.qsize() >= _MOST_QUEUED_JOBS:
            raise MalformedError("The coordinator sends work without waiting for answers.")
        self._jobs.put_nowait(partial(job, *arguments))

    async def _work(self) -> None:
        while True:
            await (await self._jobs.get())()

    async def _set_up(self, step: Callable[[], Awaitable[pb.WorkerMessage]]) -> None:
        try:
            answer = await step()
            if answer.wants_backbone:
                await self._send(answer)
                answer = await self._thread.go_on_with(await self._backbones.get())
            await self._send(answer)
        except Exception as error:
            await self._send(pb.WorkerMessage(failure=self._failure(error, about_data=True)))
            raise

    async def _do(
        self, task: pb.Task, held: dict[str, FlatTensors], withdrawn: threading.Event
    ) -> None:
        try:
            result, payloads = await self._thread.do(task, held, withdrawn.is_set)
        except Exception as error:
            failure = self._failure(error, about_data=task.kind in _ABOUT_DATA)
            failure.id.CopyFrom(task.id)
            await self._send(pb.WorkerMessage(failure=failure), task)
            if isinstance(error, RefusedError):  # only the site's owner can settle it
                raise
            if not withdrawn.is_set():
                log.warning("Round %d failed here: %s", task.id.round, _words(error))
                log.debug("The failure's origin:", exc_info=error)
        else:
            result.id.CopyFrom(task.id)
            filled = {name: flat for name, flat in payloads.items() if len(flat.buffer)}
            result.payloads.extend(header_of(name, flat.layout) for name, flat in filled.items())
            await self._send(pb.WorkerMessage(result=result), task, filled)
        finally:
            withdrawn.set()
            self._withdrawn.pop(task.id.attempt, None)

    def _failure(self, error: Exception, *, about_data: bool) -> pb.Failure:
        code = error.exit_code if isinstance(error, FedmixError) else WorkerError.exit_code
        words = _words(error)
        if self._hello.site_key and not isinstance(error, MembershipError):
            if about_data:  # such errors quote file names, rows and values
                words = "the site cannot go on with its data or settings, and its own log says why."
            elif isinstance(error, DivergedError):  # and these a loss
                words = "its training diverged, and its own log says how."
        return pb.Failure(message=printable(words), exit_code=code)

    async def _read(self) -> pb.CoordinatorMessage:
        message = await self._call.read()
        if not isinstance(message, pb.CoordinatorMessage):
            raise StreamEnded
        return message

    async def _send(
        self,
        message: pb.WorkerMessage,
        task: pb.Task | None = None,
        payloads: dict[str, FlatTensors] | None = None,
    ) -> None:
        """All but the greeting and pulses goes this way, so nothing leaves a site unrecorded."""
        payloads = payloads or {}
        if self._trail.is_kept and payloads:  # whose hash takes a while
            await asyncio.to_thread(self._trail.sending, message, task, payloads)
        elif self._trail.is_kept:
            self._trail.sending(message, task, payloads)
        await self._write_all(messages_of(message, *payloads.values()))

    async def _write(self, message: pb.WorkerMessage) -> None:
        await self._write_all([message])

    async def _write_all(self, messages: Iterable[pb.WorkerMessage]) -> None:
        async with self._writing:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader learns why
                for message in messages:
                    await self._call.write(message)


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, FedmixError) else f"{type(error).__name__}: {error}"
