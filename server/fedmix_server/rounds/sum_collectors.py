"""Check and keep what sites send in the three steps of a masked sum."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from fedmix_common.masking.keys import KEY_BYTES
from fedmix_common.masking.masks import add_words, apply_masks
from fedmix_common.masking.roster import are_distinct, fault_in
from fedmix_common.masking.scores import HEADLINE_FIGURES
from fedmix_common.masking.words import CHECK, Words
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, MalformedError, layout_difference
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.storage.metrics import SiteScore
from fedmix_server.workers.registry import Attempt, WorkerRegistry
from fedmix_server.workers.worker import Worker

_LARGEST_FIGURE = 1e100
_LONGEST_OFFER = 256  # bytes. Every member is sent them all


class Headline(NamedTuple):
    score: SiteScore
    below_chance: list[str]


class OfferCollector:
    """Refuses all that the other sites would, since they would blame the coordinator."""

    def __init__(self, registry: WorkerRegistry, run: str, updates_needed: int) -> None:
        self.offers: dict[str, pb.Offer] = {}
        self.workers: dict[str, Worker] = {}  # an offer lasts only as long as its connection
        self.headlines: dict[str, Headline] = {}
        self._registry, self._run, self._updates_needed = registry, run, updates_needed

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        site, offer = attempt.worker, result.offer
        if layouts or not result.HasField("offer") or offer.ByteSize() > _LONGEST_OFFER:
            raise MalformedError("it is not an offer to a masked sum")
        if fault := fault_in(self._run, site, offer):
            raise MalformedError(f"it has {fault}")
        if attempt.kind == "train" and offer.records != attempt.records:
            raise MalformedError(f"it claims {offer.records:,} records, not {attempt.records:,}")
        if attempt.kind == "train" and offer.min_sites > self._updates_needed:
            raise MalformedError(f"it asks for {offer.min_sites} sites, which a round may lack")
        if attempt.kind in ("evaluate", "fine-tune") and offer.records:
            _check_headline(result.headline)
        self.workers[site] = self._registry.present[site]

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        site, offer = attempt.worker, result.offer
        if not are_distinct(self.offers | {site: offer}):
            raise MalformedError("it has another site's key")
        self.offers[site] = offer
        self.headlines.pop(site, None)
        if attempt.kind in ("evaluate", "fine-tune") and offer.records:
            score = SiteScore(records=offer.records, **result.headline.figures)
            self.headlines[site] = Headline(score, list(result.headline.below_chance))


class UploadCollector:
    """Holds one running total, however many sites there are."""

    def __init__(self, name: str, words: Words) -> None:
        self._name, self._words = name, words
        self._total: FlatTensors | None = None

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        if layouts.keys() != {self._name}:
            raise MalformedError(f"it must have the payload {self._name!r}, and no other")
        if difference := layout_difference(layouts[self._name], self._words.layout):
            raise MalformedError(difference)

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        if self._total is None:
            self._total = payloads[self._name]
        else:
            add_words(self._total, payloads[self._name])

    def opened(self, seeds: Mapping[str, bytes]) -> dict[str, Tensor] | None:
        """The sum, or None if the masks have not cancelled."""
        assert self._total
        apply_masks(self._total, [(seed, -1) for seed in seeds.values()])
        if unpack(self._total)[CHECK.name].any():
            return None
        return self._words.decode(self._total, len(seeds))


class SeedCollector:
    def __init__(self) -> None:
        self.seeds: dict[str, bytes] = {}

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        if layouts or len(result.seed) != KEY_BYTES:
            raise MalformedError(f"it is not {KEY_BYTES} bytes and nothing else")

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        self.seeds[attempt.worker] = result.seed


def _check_headline(headline: pb.Headline) -> None:
    ranges = {"accuracy": (0, 1), "auc": (0, 1 + 1e-9), "r2": (-math.inf, 1), "rmse": (0, math.inf)}
    if not headline.figures or not set(headline.figures) <= set(HEADLINE_FIGURES):
        raise MalformedError("its headline has other figures than a score has")
    for name, value in headline.figures.items():
        least, most = ranges[name]
        if not (least <= value <= most and abs(value) < _LARGEST_FIGURE):
            raise MalformedError(f"its {name} is {value}, which no records could give")
