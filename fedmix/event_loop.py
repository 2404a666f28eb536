"""One event loop for the whole process, on its own thread.

grpc.aio does not share well between loops, and a notebook's loop is already running.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_starting = threading.Lock()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fedmix-loop", daemon=True).start()
    return loop


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        return asyncio.run_coroutine_threadsafe(coroutine, _start_loop())


class Errands:
    """Calls that other threads hand to the one that waits in `run_to_end`.

    A notebook shows output in the right cell, and plots safely, only on its own thread.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._abandoned: Future[None] = Future()

    def call(self, function: Callable[[T], None], value: T) -> None:
        """Block until the waiting thread has made the call, and raise what it raised."""
        done: Future[None] = Future()

        def errand() -> None:
            try:
                function(value)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._queue.put(errand)
        wait([done, self._abandoned], return_when=FIRST_COMPLETED)
        if done.done():
            done.result()

    def run_until_closed(self) -> None:
        try:
            while errand := self._next():
                errand()
        finally:
            self._abandoned.set_result(None)

    def close(self) -> None:
        self._queue.put(None)

    def _next(self) -> Callable[[], None] | None:
        while True:
            with suppress(Empty):  # on Windows, Ctrl-C cannot break a wait that has no end
                return self._queue.get(timeout=0.5)


def run_to_end(coroutine: Coroutine[Any, Any, T], errands: Errands | None = None) -> T:
    """Block until the coroutine ends. On Ctrl-C, cancel it and let it clean up first."""
    ended, errands = threading.Event(), errands or Errands()

    async def watched() -> T:
        try:
            return await coroutine
        finally:
            ended.set()
            errands.close()

    future = start(watched())
    try:
        errands.run_until_closed()
        return future.result()
    except (KeyboardInterrupt, SystemExit):
        future.cancel()
        ended.wait(30)
        raise
