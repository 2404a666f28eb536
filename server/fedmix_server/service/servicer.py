"""The `Work` call: admits a worker, then carries messages both ways until one side ends it."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import grpc

from fedmix_common.errors import FedmixError, RefusedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.channel import PULSE_SECONDS
from fedmix_common.wire.errors import printable
from fedmix_common.wire.experiment import encode_experiment
from fedmix_server.population.base import Population
from fedmix_server.service.auth import token_digest
from fedmix_server.service.budget import UploadBudget
from fedmix_server.service.connection import Connection
from fedmix_server.trust.admission import Admission
from fedmix_server.trust.secrets import COMMON, Secrets
from fedmix_server.workers.worker import Worker, finish_message

log = logging.getLogger("fedmix")
Context = grpc.aio.ServicerContext[pb.WorkerMessage, pb.CoordinatorMessage]

_HELLO_SECONDS = 30.0
_GOODBYE_SECONDS = 2 * PULSE_SECONDS  # of silence
_SITE_UPLOADS = 8  # sites may be on slow links, which should not queue behind each other


class Servicer:
    def __init__(
        self,
        population: Population,
        secrets: Secrets,
        method: str,
        on_platform: Callable[[str], None],
    ) -> None:
        self.last_arrival = population.dispatcher.registry.clock()
        self._population = population
        self._dispatcher = population.dispatcher
        self._secrets = secrets
        self._on_platform = on_platform
        self._experiment = encode_experiment(population.experiment)
        is_sites_run = population.experiment.is_sites_run
        self._method, self._admission = method, Admission(secrets, is_sites_run)
        self._budget = UploadBudget(_SITE_UPLOADS) if is_sites_run else UploadBudget()
        self._instances: dict[str, str] = {}  # by name, the process that was last ready
        self._latecomers: set[str] = set()  # the processes that dialled after the end

    async def Work(self, _requests: Any, context: Context) -> None:
        async def read() -> pb.WorkerMessage | None:
            message = await context.read()
            return message if isinstance(message, pb.WorkerMessage) else None

        async with asyncio.timeout(_HELLO_SECONDS):
            first = await read()
        hello = first.hello if first else pb.Hello()
        self._note_arrival(hello)
        try:
            worker = self._admit(hello, context)
        except FedmixError as error:
            log.warning("A worker at %s is turned away: %s", context.peer(), error)
            name, address = printable(hello.name, 80) or None, unquote(context.peer())
            self._dispatcher.audit.record("refused", site=name, address=address, reason=str(error))
            await context.write(finish_message(error))
            return
        connection = Connection(worker, read, self._population, self._budget, self._on_ready)
        listening = asyncio.create_task(connection.listen())
        speaking = asyncio.create_task(self._speak(worker, context))
        try:
            await asyncio.wait((listening, speaking), return_when=asyncio.FIRST_COMPLETED)
            if speaking.done() and not speaking.exception():
                await self._see_off(worker, connection, listening)
            if listening.done():
                listening.result()
        finally:
            listening.cancel()
            speaking.cancel()
            if worker in self._dispatcher.registry and not self._dispatcher.farewell:
                log.info("%s has left.", worker.name)
            self._dispatcher.leave(worker)

    def _note_arrival(self, hello: pb.Hello) -> None:
        """A worker that keeps dialling for an extension must not keep a finished run open."""
        if hello.instance not in self._latecomers:
            self.last_arrival = self._dispatcher.registry.clock()
        if self._dispatcher.farewell:
            self._latecomers.add(hello.instance)

    async def _see_off(
        self, worker: Worker, connection: Connection, listening: asyncio.Task[None]
    ) -> None:
        """On a slow link the last word may be behind a model. A worker pulses until it hears."""
        while not listening.done():
            heard = connection.messages_heard
            await asyncio.wait((listening,), timeout=_GOODBYE_SECONDS)
            if connection.messages_heard == heard or worker not in self._dispatcher.registry:
                return

    def _admit(self, hello: pb.Hello, context: Context) -> Worker:
        dispatcher = self._dispatcher
        digest = token_digest(context.invocation_metadata())
        if not hello.instance or not (grant := self._secrets.grants().get(digest)):
            raise RefusedError("The greeting is malformed.")
        name = self._admission.name_for(hello, grant, dispatcher.registry.present)
        dispatcher.join(worker := Worker(name, hello.instance, digest, hello.host, hello.slot))
        invite, address = grant.name or COMMON, unquote(context.peer())
        dispatcher.audit.record("joined", site=name, invite=invite, address=address)
        welcome = pb.Welcome(
            name=name, slot=worker.slot, experiment=self._experiment, method=self._method
        )
        if (backbone := self._population.backbone) and not self._population.experiment.is_sites_run:
            welcome.backbone = backbone.model_dump_json()
        worker.send(dispatcher.farewell or pb.CoordinatorMessage(welcome=welcome))
        return worker

    def _on_ready(self, worker: Worker, ready: pb.Ready) -> None:
        records = f", with {ready.records:,} records" if ready.records else ""
        worker.holds["base"] = ready.base
        worker.min_records = ready.min_records
        worker.device = printable(ready.device, 100)
        log.info("%s has joined, on %s%s.", worker.name, worker.device, records)
        restarted = self._instances.get(worker.name) != worker.instance
        self._instances[worker.name] = worker.instance
        self._dispatcher.mark_ready(worker, ready.records, restarted=restarted)
        self._on_platform(printable(ready.platform, 200))

    @staticmethod
    async def _speak(worker: Worker, context: Context) -> None:
        while True:
            try:
                async with asyncio.timeout(PULSE_SECONDS):
                    messages = await worker.outbox.get()
            except TimeoutError:
                messages = [pb.CoordinatorMessage()]
            for message in messages:
                await context.write(message)
                if message.HasField("finish"):
                    return
