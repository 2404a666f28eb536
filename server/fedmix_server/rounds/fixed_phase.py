"""A phase that needs one answer on each of some connections, and ends when it cannot have them."""

import logging
from collections.abc import Iterable, Iterator

from fedmix_common.errors import FedmixError, WorkerError
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.workers.registry import Kind, WorkerRegistry
from fedmix_server.workers.worker import Worker

log = logging.getLogger("fedmix")


class MemberLost(Exception):
    def __init__(self, site: str, error: FedmixError | None) -> None:
        super().__init__(site, error)
        self.site, self.error = site, error  # None if it has just left


class FixedPhase(Phase):
    """Its sites need not be ready."""

    def __init__(
        self,
        registry: WorkerRegistry,
        kind: Kind,
        round_number: int,
        workers: Iterable[Worker],
        patience: float | None = None,
    ) -> None:
        self._workers = {worker.name: worker for worker in workers}
        super().__init__(registry, kind, round_number, dict.fromkeys(self._workers, 0))
        self._give_up_at = None if patience is None else registry.clock() + patience

    @property
    def has_begun(self) -> bool:
        return bool(self._attempts)

    def obstacle(self) -> str | None:
        awaited = sorted(self._workers.keys() - self.done.keys())
        for site in awaited:
            if site in self.failures or self._workers[site] not in self.registry:
                raise MemberLost(site, self.failures.get(site))
        if not awaited:
            return None
        if self._give_up_at is not None and self.registry.clock() >= self._give_up_at:
            log.warning(
                "%s is too slow for sites.deadline, so a sum goes on without it.", awaited[0]
            )
            raise MemberLost(awaited[0], WorkerError("it did not answer within sites.deadline."))
        return f"{self._title().lower()} at {listed(awaited)}"

    def withdraw(self, site: str, error: FedmixError | None) -> None:
        raise MemberLost(site, error)

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for site in self._workers:
            if site not in self.done and site not in self.registry.running:
                yield site, (site,)
