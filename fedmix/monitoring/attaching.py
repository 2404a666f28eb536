"""Adds the optional observers to a coordinator's plan."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TypeVar

from fedmix.monitoring.tensorboard import Board
from fedmix_common.errors import InputError
from fedmix_common.wire.address import Address
from fedmix_server.progress.status import RunStatus
from fedmix_server.serving import ServerPlan
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")
T = TypeVar("T")


@contextmanager
def observed(
    plan: ServerPlan, monitor: str | int | None, tensorboard: bool
) -> Iterator[ServerPlan]:
    with ExitStack() as stack:
        if tensorboard:
            board = stack.enter_context(closing(Board(plan.out / "tensorboard")))
            plan = replace(plan, on_round=_both(board.add, plan.on_round))
        if monitor is not None:
            update = stack.enter_context(_live_page(plan, _address_of(str(monitor))))
            plan = replace(plan, on_status=_both(update, plan.on_status))
        yield plan


def _address_of(text: str) -> Address:
    address = Address.parse(f"127.0.0.1:{text}" if text.isdigit() else text, default_port=-1)
    if address.port < 0:
        raise InputError(f"--monitor takes PORT or HOST:PORT, such as 8471, not {text!r}.")
    return address


@contextmanager
def _live_page(plan: ServerPlan, address: Address) -> Iterator[Callable[[RunStatus], None]]:
    from fedmix.monitoring.access import LocalAccess, TokenAccess
    from fedmix.monitoring.live_page import LivePage  # matplotlib is slow to import
    from fedmix.monitoring.web import Access, serving_http

    page, keys = LivePage(plan.experiment, RunFolder(plan.out)), Secrets(plan.secrets)
    access: Access = LocalAccess()
    scheme, hint = "http", ""
    if not address.is_loopback:
        access = TokenAccess(keys.private / "monitor", plan.identity or keys.own_identity())
        scheme, hint = "https", f" with the token in {access.token_file}"
    with serving_http(address, access, page.answer) as bound:
        log.info("Watch the run at %s://%s/%s", scheme, bound, hint)
        yield page.update


def _both(first: Callable[[T], None], second: Callable[[T], None]) -> Callable[[T], None]:
    def call(value: T) -> None:
        first(value)
        second(value)

    return call
