"""When enough workers are present for rounds to begin."""

from collections.abc import Callable, Collection

from fedmix_common.masking import MIN_SITES
from fedmix_server.rounds.phase import listed
from fedmix_server.workers.registry import WorkerRegistry

_STRAGGLER_SECONDS = 60.0
_REDIAL_SECONDS = 3.0  # for sites that were dialling already


class SettledWorkers:
    """Waits until nobody has joined for a while, so that a short run leaves no worker out."""

    def __init__(self, registry: WorkerRegistry, quiet_seconds: float) -> None:
        self._registry = registry
        self._quiet_seconds = quiet_seconds
        self._seen: set[str] = set()
        self._last_join = registry.clock()
        self._first_ready: float | None = None

    def is_quiet(self) -> bool:
        present = self._registry.preparing | self._registry.ready.keys()
        if not present <= self._seen:
            self._seen |= present
            self._last_join = self._registry.clock()
        return self._registry.clock() - self._last_join >= self._quiet_seconds

    def obstacle(self) -> str | None:
        registry, is_quiet = self._registry, self.is_quiet()
        if registry.ready:
            self._first_ready = registry.clock() if self._first_ready is None else self._first_ready
            if registry.clock() - self._first_ready > _STRAGGLER_SECONDS:
                return None
        if registry.preparing:
            return f"{listed(registry.preparing)} to load data"
        if not registry.ready:
            return "a worker to join"
        return None if is_quiet else "more workers to join"


class EnoughSites:
    """Waits for every expected site, but only for `patience` seconds once there is a quorum."""

    def __init__(
        self,
        registry: WorkerRegistry,
        present: Callable[[], Collection[str]],
        known: Collection[str],
        *,
        size: int,
        quorum: int,
        patience: float,
    ) -> None:
        self._registry, self._present, self._known = registry, present, known
        self._size, self._quorum, self._patience = size, quorum, patience
        self._quorate_at: float | None = None

    def obstacle(self, expected: int) -> str | None:
        present, now = self._present(), self._registry.clock()
        if len(present) >= self._size:
            return None
        loading = self._registry.preparing.difference(present)
        here = {*present, *loading}
        who = f"sites: {len(here)} of {self._size} are here"
        who += f" ({listed(here)})" if here else ""
        who += f", with {listed(loading)} loading data" if loading else ""
        who += f", but not {listed(absent)}" if (absent := set(self._known) - here) else ""
        if len(present) < self._quorum:
            self._quorate_at = None
            return who + (way_on(len(here)) if len(here) < self._quorum else "")
        self._quorate_at = now if self._quorate_at is None else self._quorate_at
        is_complete = len(present) >= expected and not loading
        patience = min(self._patience, _REDIAL_SECONDS) if is_complete else self._patience
        if now - self._quorate_at >= patience:
            return None
        return f"{who}; the rest have {patience:g} s, and may still join later"


def way_on(sites: int) -> str:
    """The end of a sentence that says whom a run is waiting for."""
    advice = f"run the coordinator again with --set sites.quorum={sites}"
    if sites < MIN_SITES:
        advice += f", and each site with --min-sites {sites}"
    return f". To go on with fewer sites, {advice}" if sites > 0 else ""
