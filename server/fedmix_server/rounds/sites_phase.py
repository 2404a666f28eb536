"""A phase of a sites run."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from fedmix_common.errors import FedmixError
from fedmix_common.masking.roster import records_hiding
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.rounds.start import way_on
from fedmix_server.workers.registry import Attempt, Kind, WorkerRegistry

_STOP_SECONDS = 10.0  # for a site to give up an earlier task; after that it is taken to be stuck
_LONGEST_PAUSE = 60.0


class SitesPhase(Phase):
    """Closes when all of its sites have answered, however long one of them is away.

    Given a quorum, it closes with that many once every site present has answered or the deadline
    has passed. While a quorum is in doubt, other sites stand in. Failed sites try again.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        kind: Kind,
        round_number: int,
        records: Mapping[str, int],
        *,
        quorum: int | None,
        deadline: float,
        expected: int,
    ) -> None:
        super().__init__(registry, kind, round_number, records)
        self._needs_all = quorum is None
        self._quorum = len(records) if quorum is None else quorum
        self._opened = registry.clock()
        self._deadline = deadline
        self._expected = expected
        self._most = max(len(records), self._quorum)
        self._is_raised = False
        self._tries: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}

    def fail(self, attempt: Attempt, error: FedmixError) -> None:
        super().fail(attempt, error)
        self._rest(attempt.worker)

    def withdraw(self, site: str, error: FedmixError | None) -> None:
        del self.done[site]
        if error:
            self.failures[site] = error
            self._rest(site)

    def start_again(self, only: Collection[str] | None = None) -> None:
        super().start_again()
        self._opened = self.registry.clock()
        if only is not None:
            self.records = {site: self.records[site] for site in only}
            self._needs_all, self._quorum, self._most = True, len(only), len(only)

    def patience(self) -> float | None:
        return self._deadline if len(self.done) > self._quorum else None

    def obstacle(self) -> str | None:
        awaited = self._awaited()
        if len(self.done) >= self._quorum and (
            len(self.done) >= self._most or self._is_late() or not awaited
        ):
            if len(self.done) >= self._expected or not self._lacks_records():
                return None
            self._quorum = len(self.done) + 1  # or its sites would refuse the sum, and stop
            self._most, self._is_raised = max(self._most, self._quorum), True
        absent = self.records.keys() - self.done.keys() - self.registry.ready.keys()
        if self._needs_all and (absent := absent - self.registry.preparing):
            where = f"{listed(absent)} to return for {self._title().lower()}"
            return where + way_on(self._expected - len(absent))
        if awaited:
            is_held_up = self._needs_all and self._is_late()
            advice = way_on(self._expected - len(awaited)) if is_held_up else ""
            return f"{self._title().lower()} at {listed(awaited)}{advice}"
        self._check_hope()
        if self._needs_all:
            rest = self.records.keys() - self.done.keys()
            if not self.failures:
                return f"{listed(rest)} to load data"
            advice = way_on(self._expected - len(rest))
            return f"{listed(rest)} to try {self._title().lower()} again{advice}"
        failed = f", and {listed(self.failures)} will try again" if self.failures else ""
        if self._is_raised:
            return f"another site: those here have too few records for --min-records{failed}"
        return f"another site: {len(self.done)} of a quorum of {self._quorum} have answered{failed}"

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        trusted = set() if self._is_late() else self._awaited()
        shortfall = max(0, self._quorum - len(self.done) - len(trusted))
        rested = [site for site in self.failures if self.registry.clock() >= self._retry_at[site]]
        outsiders = (
            [] if self._needs_all else sorted(self.registry.idle.keys() - self.records.keys())
        )
        for site in (outsiders + rested)[:shortfall]:
            self.records.setdefault(site, 0)
            self.failures.pop(site, None)
        for site in sorted(self._awaited() & self.registry.idle.keys()):
            self.records[site] = self.registry.ready[site]  # it may have come back with other data
            yield site, (site,)

    def _rest(self, site: str) -> None:
        self._retry_at[site] = self.registry.clock() + min(2 ** self._tries[site], _LONGEST_PAUSE)
        self._tries[site] += 1

    def _awaited(self) -> set[str]:
        awaited = (self.records.keys() & self.registry.ready.keys()) - {*self.done, *self.failures}
        if self.registry.clock() - self._opened < _STOP_SECONDS:
            return awaited
        return awaited - {
            site for site, task in self.registry.running.items() if not self.wants(task)
        }

    def _lacks_records(self) -> bool:
        records, present = {site: self.records[site] for site in self.done}, self.registry.present
        return self.kind == "train" and any(
            site in present and records_hiding(site, records) < present[site].min_records
            for site in records
        )

    def _is_late(self) -> bool:
        return self.registry.clock() - self._opened >= self._deadline

    def _check_hope(self) -> None:
        """Repeated failures end the run: at once if no site succeeds, else at the deadline."""
        present = self.registry.ready.keys() | self.registry.preparing
        broken = {site for site in self.failures if self._tries[site] > 1} & present
        if not broken:
            return
        is_short = self._needs_all or self._expected - len(broken) < self._quorum
        is_everyone = not self.done and present <= broken
        if is_everyone and (is_short or self._is_late()):
            raise self._hopeless("failed at every site")
        if is_short and self._is_late():
            advice = way_on(min(self._quorum, self._expected - len(broken)))
            raise self._hopeless(f"failed at too many sites for a quorum of {self._quorum}{advice}")
