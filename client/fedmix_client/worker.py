"""Dials the coordinator, again and again if need be, until the run is over."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from typing import Any

import grpc

from fedmix_client.desk import Desk
from fedmix_client.identity import make_hello
from fedmix_client.plan import WorkerPlan
from fedmix_client.session import Session, StreamEnded
from fedmix_common.errors import InputError, UnreachableError
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.address import Address
from fedmix_common.wire.channel import open_channel, reason_to_retry
from fedmix_common.wire.invite import FINISHED_MARK, Invite

log = logging.getLogger("fedmix")

_REDIAL_SECONDS = 0.5
_FRESH_MARK_SECONDS = 120.0  # an older mark is of a run that is about to be extended
_MARK_GRACE_SECONDS = 15.0  # for a coordinator that is starting to take the mark away


async def work(plan: WorkerPlan) -> None:
    invite = Invite.read(plan.invite)
    hello = make_hello(plan, invite)
    started, lost_at, has_complained = time.time(), time.monotonic(), False
    with closing(Desk(plan)) as desk:
        while True:
            address = Address.parse(plan.server or invite.address)
            async with open_channel(invite, address) as channel:
                stub: Any = fedmix_pb2_grpc.CoordinatorStub(channel)
                session = Session(stub.Work(metadata=invite.metadata), hello, desk)
                try:
                    await session.run()
                    log.info("The run has finished.")
                    return
                except StreamEnded:
                    reason = "the stream ended"
                except grpc.aio.AioRpcError as error:
                    reason = reason_to_retry(error, address)
            if session.was_welcomed:
                lost_at, has_complained = time.monotonic(), False
            waited = time.monotonic() - lost_at
            if waited > _MARK_GRACE_SECONDS and _is_marked_finished(plan, started):
                log.info("The run has finished.")
                return
            if waited > plan.patience:
                raise UnreachableError(
                    f"No coordinator has answered at {address} for {plan.patience:g} s: {reason}"
                )
            if not has_complained:
                log.info("Waiting for the coordinator at %s (%s).", address, reason)
                has_complained = True
            await asyncio.sleep(_REDIAL_SECONDS)
            with suppress(InputError):  # a coordinator that restarts may have another port
                invite = Invite.read(plan.invite)


def _is_marked_finished(plan: WorkerPlan, started: float) -> bool:
    try:
        return (plan.invite.parent / FINISHED_MARK).stat().st_mtime > started - _FRESH_MARK_SECONDS
    except OSError:
        return False
