"""The coordinator's half of a masked sum: it gathers offers, then uploads, then seeds.

A site that is lost before the opening costs a new roster, and the others keep their values. One
that is lost during it costs everyone's values, since none is ever masked again once it is opened.
"""

import itertools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fedmix_common.errors import WorkerError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.roster import PAYLOADS, fewest_holders, is_of_scores, words_for
from fedmix_common.masking.words import Words
from fedmix_common.tensors.flat import Layout, size_of
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.rounds.collectors import Collector
from fedmix_server.rounds.fixed_phase import FixedPhase, MemberLost
from fedmix_server.rounds.phase import Phase, listed
from fedmix_server.rounds.sum_collectors import (
    Headline,
    OfferCollector,
    SeedCollector,
    UploadCollector,
)
from fedmix_server.workers.dispatcher import Dispatcher, OwnPayloads
from fedmix_server.workers.payloads import Payload
from fedmix_server.workers.registry import KINDS, Kind

log = logging.getLogger("fedmix")
OnOpening = Callable[[Collection[str]], None]

_MOST_SPOILT = 3  # attempts at one sum
_TIMED_AS = {"validate": "evaluate", "mean sums": "means"}


@dataclass(frozen=True)
class Total:
    tensors: dict[str, Tensor]  # empty if too few sites have records
    records: dict[str, int]  # of each member
    left_out: list[str]  # sites with records, for whose --min-sites there were too few others
    headlines: dict[str, Headline]  # of scores


class MaskedSums:
    def __init__(self, experiment: Experiment, dispatcher: Dispatcher) -> None:
        self._experiment, self._dispatcher = experiment, dispatcher
        self._attempts = itertools.count(1)

    async def add_up(
        self,
        phase: Phase,
        layout: Layout,
        request: str = "",
        payloads: Sequence[Payload] = (),
        *,
        same_members: bool = False,
        on_opening: OnOpening = lambda members: None,
    ) -> Total:
        """Values that do not change need the `same_members` once their opening has begun.

        `on_opening` is called before it does, so that they can be stored.
        """
        words = Words.for_addends(layout, self._experiment.partition.clients)
        return await self._sum(
            phase, words, request, payloads, lambda clients: [], same_members, on_opening
        )

    async def average(
        self, phase: Phase, words: Words, payloads: Sequence[Payload], own: OwnPayloads
    ) -> Total:
        return await self._sum(phase, words, "", payloads, own, same_members=False)

    async def _sum(
        self,
        phase: Phase,
        words: Words,
        request: str,
        payloads: Sequence[Payload],
        own: OwnPayloads,
        same_members: bool,
        on_opening: OnOpening = lambda members: None,
    ) -> Total:
        dispatcher, code, spoilt = self._dispatcher, KINDS[phase.kind].code, 0
        needed, timed_as = self._experiment.updates_needed, _TIMED_AS.get(phase.kind, phase.kind)
        offered = OfferCollector(dispatcher.registry, dispatcher.run_id, needed)

        def step(kind: Kind) -> FixedPhase:
            workers = [offered.workers[site] for site in members]
            return FixedPhase(dispatcher.registry, kind, phase.round, workers, phase.patience())

        async def run(step: Phase, collector: Collector, roster: pb.Roster) -> None:
            details = pb.Task(roster=roster)
            await dispatcher.gather(step, collector, [], details=details, timed_as=timed_as)

        while True:
            asked = pb.Task(request=request)
            await dispatcher.gather(phase, offered, payloads, own, details=asked, timed_as=timed_as)
            offers = {site: offered.offers[site] for site in sorted(phase.done)}
            if not (members := _willing(code, offers)):
                return _total({}, members, offers, offered)
            roster = pb.Roster(attempt=next(self._attempts), members=members)
            uploads = UploadCollector(PAYLOADS[code], words_for(words, roster))
            seeds, opening = SeedCollector(), None
            try:
                await run(step("upload"), uploads, roster)
                on_opening(members)
                await run(opening := step("open"), seeds, pb.Roster(attempt=roster.attempt))
            except MemberLost as lost:
                phase.withdraw(lost.site, lost.error)
                if not (opening and opening.has_begun):
                    continue
                log.info("%s was lost while a sum was being opened, so all start anew.", lost.site)
            else:
                with dispatcher.meter.timing("aggregate"):
                    tensors = await dispatcher.compute(uploads.opened, seeds.seeds)
                audit = dispatcher.audit.about(round=phase.round, attempt=roster.attempt)
                audit.record(
                    "sum opened",
                    what=PAYLOADS[KINDS[phase.kind].code],
                    bytes=size_of(words_for(words, roster).layout),
                    roster={site: offer.records for site, offer in members.items()},
                    spoilt=tensors is None or None,
                )
                if tensors is not None:
                    return _total(tensors, members, offers, offered)
                _note_spoilt(spoilt := spoilt + 1, phase, members)
            phase.start_again(members if same_members else None)


def _willing(kind: "pb.Task.Kind", offers: Mapping[str, pb.Offer]) -> dict[str, pb.Offer]:
    """The largest roster that each of its sites would accept."""
    members = {site: own for site, own in offers.items() if own.records or is_of_scores(kind)}
    while True:
        holders = sum(own.records > 0 for own in members.values())
        willing = {
            site: own
            for site, own in members.items()
            if own.min_sites <= len(members)
            and max(1, fewest_holders(kind, own.min_sites)) <= holders
        }
        if len(willing) == len(members):
            return members
        members = willing


def _total(
    tensors: dict[str, Tensor],
    members: Mapping[str, pb.Offer],
    offers: Mapping[str, pb.Offer],
    offered: OfferCollector,
) -> Total:
    left_out = [site for site, offer in offers.items() if offer.records and site not in members]
    scored = members or offers
    headlines = {site: own for site, own in offered.headlines.items() if site in scored}
    return Total(tensors, {site: own.records for site, own in members.items()}, left_out, headlines)


def _note_spoilt(times: int, phase: Phase, members: Mapping[str, pb.Offer]) -> None:
    what = PAYLOADS[KINDS[phase.kind].code]
    problem = f"The masks of {listed(members)} did not cancel in round {phase.round} ({what})"
    if times >= _MOST_SPOILT:
        raise WorkerError(
            f"{problem}, {times} times. One of those sites is faulty, or runs another version of "
            "fedmix. Masks hide which."
        )
    log.warning("%s, so that sum is discarded and made again.", problem)
