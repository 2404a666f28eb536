"""One connected worker, and what is sent to it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedmix_common.errors import FedmixError
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:  # `fedmix status` reads this file, and starts without torch
    from fedmix_server.workers.payloads import Payload


@dataclass(eq=False)
class Worker:
    name: str
    instance: str = ""
    token_digest: str = ""
    host: str = ""
    slot: int = 0  # its index on its host
    device: str | None = None  # known once it is ready
    min_records: int = 0  # a site's rule for sums of updates
    outbox: asyncio.Queue[Sequence[pb.CoordinatorMessage]] = field(default_factory=asyncio.Queue)
    holds: dict[str, str] = field(default_factory=dict)  # the id of each name's payload
    cancelled: int = 0  # the last attempt that it was told to give up

    def send(self, message: pb.CoordinatorMessage) -> None:
        self.outbox.put_nowait([message])

    def send_payload(self, payload: "Payload") -> int:
        """Returns the bytes sent: none, if the worker holds them already."""
        if self.holds.get(payload.name) == payload.id:
            return 0
        self.holds[payload.name] = payload.id
        self.outbox.put_nowait(payload.messages)
        return payload.size


def finish_message(error: FedmixError | None) -> pb.CoordinatorMessage:
    finish = pb.Finish(exit_code=error.exit_code, message=str(error)) if error else pb.Finish()
    return pb.CoordinatorMessage(finish=finish)
