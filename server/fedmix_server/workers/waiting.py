"""Whenever the coordinator waits, it says for what."""

import logging
from collections.abc import Callable

log = logging.getLogger("fedmix")

_FIRST_WORD = 5.0  # seconds, so that quick rounds stay quiet
_NEWS = 10.0
_REMINDER = 60.0


class WaitNotice:
    """Logs one wait's reason, sparingly."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since = clock()
        self._said: str | None = None

    def update(self, reason: str) -> None:
        pause = _FIRST_WORD if not self._said else _REMINDER if reason == self._said else _NEWS
        if self._clock() - self._since >= pause:
            log.info("Waiting for %s.", reason)
            self._since, self._said = self._clock(), reason
