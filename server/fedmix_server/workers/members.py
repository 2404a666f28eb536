"""Connected workers, and how each gets its identity."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedmix_common import limits
from fedmix_common.errors import FedmixError, InputError, RefusedError
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import manifest_of, messages_of
from fedmix_server.trust.secrets import Grant, Secrets, check_name

_serials = itertools.count(1)
_LONGEST_KEY = 128


class Payload:
    """A model or a pool, cut into messages once for all workers."""

    def __init__(self, kind: str, flat: FlatTensors) -> None:
        self.kind = kind
        self.serial = next(_serials)
        self.size = len(flat.buffer)
        header = pb.CoordinatorMessage()
        getattr(header, kind).CopyFrom(manifest_of(flat.layout))
        self.messages = list(messages_of(header, flat))


@dataclass(eq=False)
class Worker:
    name: str
    instance: str
    token_digest: str
    host: str
    slot: int
    device: str | None = None  # known once it is ready
    serial: int = field(default_factory=lambda: next(_serials))
    outbox: asyncio.Queue[Sequence[pb.CoordinatorMessage]] = field(default_factory=asyncio.Queue)
    holds: dict[str, int] = field(default_factory=dict)  # the serial of each kind of shipment
    cancelled: int = 0  # the last attempt that it was told to give up

    def send(self, message: pb.CoordinatorMessage) -> None:
        self.outbox.put_nowait([message])

    def ship(self, shipment: Payload) -> int:
        """Returns the bytes sent: none, if the worker holds them already."""
        if self.holds.get(shipment.kind) == shipment.serial:
            return 0
        self.holds[shipment.kind] = shipment.serial
        self.outbox.put_nowait(shipment.messages)
        return shipment.size


def finish_message(error: FedmixError | None) -> pb.CoordinatorMessage:
    finish = pb.Finish(exit_code=error.exit_code, message=str(error)) if error else pb.Finish()
    return pb.CoordinatorMessage(finish=finish)


class Members:
    def __init__(self, secrets: Secrets, sites_run: bool) -> None:
        self.present: dict[str, Worker] = {}
        self._secrets = secrets
        self._sites_run = sites_run
        self._numbers: dict[str, int] = {}  # by instance, so a worker keeps its name on return
        self._slots: dict[str, set[int]] = {}

    def name_for(self, hello: pb.Hello, grant: Grant) -> str:
        """The name that this worker may use. Raises if it may not join."""
        if not grant.may_work:
            raise RefusedError("This token is for health checks only.")
        if max(len(hello.instance), len(hello.host), len(hello.site_key)) > _LONGEST_KEY:
            raise RefusedError("The greeting is malformed.")
        if hello.site_key and not self._sites_run:
            raise InputError("This is a benchmark run, but the worker was started with --data.")
        if self._sites_run and not hello.site_key:
            raise InputError("This is a sites run, so each worker needs --data with its own files.")
        name = grant.name or hello.name or "worker"
        check_name(name)
        if not self._sites_run:
            name = f"{name}-{self._numbers.setdefault(hello.instance, len(self._numbers) + 1)}"
        if len(self.present) >= limits.WORKERS and name not in self.present:
            raise RefusedError(f"The coordinator is full: it takes {limits.WORKERS} workers.")
        if self._sites_run and not grant.name:
            self._secrets.bind_name(name, hello.site_key)
        return name

    def add(self, name: str, hello: pb.Hello, token_digest: str) -> Worker:
        taken = self._slots.setdefault(hello.host, set())
        wanted = itertools.chain([hello.slot] if hello.HasField("slot") else [], itertools.count())
        slot = next(slot for slot in wanted if slot not in taken)
        taken.add(slot)
        self.present[name] = Worker(name, hello.instance, token_digest, hello.host, slot)
        return self.present[name]

    def remove(self, member: Worker) -> None:
        del self.present[member.name]
        self._slots[member.host].remove(member.slot)

    def __contains__(self, member: Worker) -> bool:
        return self.present.get(member.name) is member

    def neighbours(self, member: Worker) -> int:
        """How many workers share the member's machine, itself included."""
        return len(self._slots[member.host])

    def revoked(self) -> list[Worker]:
        grants = self._secrets.grants()
        return [member for member in self.present.values() if member.token_digest not in grants]
