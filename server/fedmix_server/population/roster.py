"""Which sites a run is made of. It is stored, so that a resumed run has the same ones."""

import logging
from collections import deque
from collections.abc import Mapping

from fedmix_common.data.names import listed
from fedmix_common.errors import ConflictError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.storage.run_folder import RunFolder, SiteEntry

log = logging.getLogger("fedmix")
_LONGEST_MARKS = 256  # bytes


class Roster:
    def __init__(self, folder: RunFolder, size: int) -> None:
        self._folder, self._size = folder, size
        self.sites = folder.info().sites or {
            name: SiteEntry() for metrics in folder.metrics for name in metrics.participants
        }
        self.scored: set[str] = set(self.sites)  # whose held-out records the model has not seen

    @property
    def vacancies(self) -> int:
        return max(0, self._size - len(self.sites))

    def check(self, name: str, marks: pb.Marks, connected: Mapping[str, pb.Marks]) -> None:
        """Raise unless the site is one of the run's, or a new one for which there is room."""
        if marks.ByteSize() > _LONGEST_MARKS:
            raise MalformedError("its marks are too long")
        known = {site: set(entry.marks) for site, entry in self.sites.items()}
        if known.get(name):
            if known[name].isdisjoint(marks.records):
                raise ConflictError(
                    f"{name!r} has other records than it began this run with. Give it those, or "
                    "start a new run with another --out."
                )
            return
        known |= {site: set(theirs.records) for site, theirs in connected.items()}
        if name in self.sites:
            return
        for site, theirs in known.items():
            if not theirs.isdisjoint(marks.records):
                raise ConflictError(
                    f"{name!r} holds the same records as {site!r}, and they must not count twice. "
                    f"If it is that site, start it with --name {site!r}."
                )
        if len(known) >= self._size:
            raise ConflictError(
                f"{name!r} is not one of this run's sites, which are {listed(sorted(known))}. If "
                "it is one of them, give it that --name. Other sites need a new run."
            )

    def enrol(self, name: str, records: int, marks: pb.Marks) -> None:
        """Note a site that is about to get work."""
        before = self.sites.get(name)
        is_unseen = before is None or before.holdout == marks.holdout
        if before and before.holdout is None:  # the run began in format 1
            is_unseen = not marks.is_first_run
        holdout = marks.holdout if is_unseen else "seen"  # the old one is now trained on too
        self.scored.discard(name)
        if is_unseen:
            self.scored.add(name)
        else:
            log.warning(
                "%s now holds out other records, which the model may have trained on, so it is "
                "not scored. It has lost its state folder, or made a new release.",
                name,
            )
        entry = SiteEntry(records=records, marks=list(marks.records), holdout=holdout)
        if entry != before:
            self.sites[name] = entry
            self._folder.update(sites=self.sites)


def expected_sites(experiment: Experiment, folder: RunFolder) -> int:
    """How many to wait for: not those that the run, or its owner, has already gone on without."""
    quorum, size = experiment.sites.quorum, experiment.partition.clients
    if not experiment.is_sites_run or not folder.has_begun():
        return size
    if quorum < folder.experiment().sites.quorum:
        return quorum
    last = deque(folder.metrics, 1)
    return size - len(last[0].absent) - last[0].unjoined if last else size
