"""Dials the coordinator, again and again if need be, until the run is over."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import grpc

from fedmix_client.audit_trail import AuditTrail
from fedmix_client.compute_thread import ComputeThread
from fedmix_client.identity import make_hello
from fedmix_client.plan import WorkerPlan
from fedmix_client.session import Session, StreamEnded
from fedmix_client.site.peers import read_peers
from fedmix_common.audit import AuditLog, site_audit
from fedmix_common.errors import InputError, StorageError, UnreachableError
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.address import Address
from fedmix_common.wire.channel import open_channel, reason_to_retry
from fedmix_common.wire.invite import FINISHED_MARK, Invite

log = logging.getLogger("fedmix")

_REDIAL_SECONDS = 0.5
_FRESH_MARK_SECONDS = 120.0  # an older mark is of a run that is about to be extended
_MARK_GRACE_SECONDS = 15.0  # for a coordinator that is starting to take the mark away


class _Standstill:
    """The time that has been lost to the link since the run last moved on."""

    def __init__(self) -> None:
        self.has_joined = False
        self._since = time.monotonic()
        self._last_task: tuple[int, int] | None = None

    def after(self, session: Session) -> float:
        """Being welcomed again is no progress: the link may break in every transfer."""
        now = time.monotonic()
        is_first = session.was_welcomed and not self.has_joined
        if is_first or session.last_task not in (None, self._last_task):
            self.has_joined, self._since, self._last_task = True, now, session.last_task
        else:
            self._since = min(now, self._since + session.seconds_at_rest)
        return now - self._since


async def work(plan: WorkerPlan) -> None:
    invite = Invite.read(plan.invite)
    if plan.policy.peers:  # a mistake in it shows before any wait
        read_peers(Path(plan.policy.peers))
    hello = make_hello(plan, invite)
    started, standstill, has_complained = time.time(), _Standstill(), False
    audit = AuditLog(None) if plan.data is None else site_audit()
    with closing(ComputeThread(plan, salt=invite.ca)) as thread:
        while True:
            address = Address.parse(plan.server or invite.address)
            async with open_channel(invite, address) as channel:
                stub: Any = fedmix_pb2_grpc.CoordinatorStub(channel)
                trail = AuditTrail(audit.about(coordinator=str(address)), plan.policy)
                session = Session(stub.Work(metadata=invite.metadata), hello, thread, trail)
                try:
                    reason = await _why_lost(session, address)
                except BaseException as error:
                    with suppress(StorageError):  # or it would hide the error
                        trail.ended(error)
                    raise
                trail.ended(reason or "the run has finished")
            waited = standstill.after(session)
            if reason is None or (
                waited > _MARK_GRACE_SECONDS and _is_marked_finished(plan, started)
            ):
                if standstill.has_joined or not plan.await_extension:
                    spent = await thread.spent() if plan.data is not None else None
                    log.info("The run has finished.%s", f" {spent}" if spent else "")
                    if not standstill.has_joined:
                        log.info("To wait until it is extended, add --await-extension.")
                    return
                reason = "the run has finished, and has not been extended yet"
            if waited > plan.patience:
                trouble = (
                    f"No progress has been made with the coordinator at {address}"
                    if standstill.has_joined or plan.await_extension
                    else f"No coordinator has answered at {address}"
                )
                raise UnreachableError(f"{trouble} for {plan.patience:g} s (--wait): {reason}")
            if session.was_welcomed or not has_complained:
                log.info("Waiting for the coordinator at %s (%s).", address, reason)
                has_complained = True
            await asyncio.sleep(_REDIAL_SECONDS)
            with suppress(InputError):  # a coordinator that restarts may have another port
                invite = Invite.read(plan.invite)


async def _why_lost(session: Session, address: Address) -> str | None:
    """Run the session. None means that the run has finished."""
    try:
        await session.run()
    except StreamEnded:
        return "the stream ended"
    except grpc.aio.AioRpcError as error:
        return reason_to_retry(error, address)
    return None


def _is_marked_finished(plan: WorkerPlan, started: float) -> bool:
    try:
        return (plan.invite.parent / FINISHED_MARK).stat().st_mtime > started - _FRESH_MARK_SECONDS
    except OSError:
        return False
