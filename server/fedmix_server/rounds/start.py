"""When enough workers are present for rounds to begin."""

from collections.abc import Callable, Collection

from fedmix_server.rounds.crew import Crew
from fedmix_server.rounds.stage import listed

_STRAGGLER_SECONDS = 60.0


class SettledWorkers:
    """Waits until nobody has joined for a while, so that a short run does not outrun its crew."""

    def __init__(self, crew: Crew, quiet_seconds: float) -> None:
        self._crew = crew
        self._quiet_seconds = quiet_seconds
        self._seen: set[str] = set()
        self._last_join = crew.clock()
        self._first_ready: float | None = None

    def is_quiet(self) -> bool:
        present = self._crew.preparing | self._crew.ready.keys()
        if not present <= self._seen:
            self._seen |= present
            self._last_join = self._crew.clock()
        return self._crew.clock() - self._last_join >= self._quiet_seconds

    def obstacle(self) -> str | None:
        crew, is_quiet = self._crew, self.is_quiet()
        if crew.ready:
            self._first_ready = crew.clock() if self._first_ready is None else self._first_ready
            if crew.clock() - self._first_ready > _STRAGGLER_SECONDS:
                return None
        if crew.preparing:
            return f"{listed(crew.preparing)} to load data"
        if not crew.ready:
            return "a worker to join"
        return None if is_quiet else "more workers to join"


class EnoughSites:
    """Waits for every expected site, but only for `patience` seconds once there is a quorum."""

    def __init__(
        self,
        clock: Callable[[], float],
        present: Callable[[], Collection[str]],
        *,
        quorum: int,
        patience: float,
    ) -> None:
        self._clock = clock
        self._present = present
        self._quorum = quorum
        self._patience = patience
        self._give_up_at: float | None = None

    def obstacle(self, expected: int) -> str | None:
        present = self._present()
        count = f"{len(present)} of {expected} are here"
        count += f" ({listed(present)})" if present else ""
        if len(present) < self._quorum:
            self._give_up_at = None
            return f"sites: {count}, and at least {self._quorum} are needed"
        if self._give_up_at is None:
            self._give_up_at = self._clock() + self._patience
        if len(present) >= expected or self._clock() >= self._give_up_at:
            return None
        return f"sites: {count}; the rest have {self._patience:g} s, and may still join later"
