"""What both sides work out from the offers to a sum."""

from collections.abc import Mapping

from fedmix_common import limits
from fedmix_common.masking.keys import KEY_BYTES, is_signed, is_usable, key_statement
from fedmix_common.masking.words import Words
from fedmix_common.wire import fedmix_pb2 as pb

NONCE_BYTES = 16

# The name of the masked upload, by the kind of task that was answered with the offer.
PAYLOADS = {
    pb.Task.STATISTICS: "statistics",
    pb.Task.MEAN_SUMS: "means",
    pb.Task.TRAIN: "update",
    pb.Task.VALIDATE: "scores",
    pb.Task.EVALUATE: "scores",
    pb.Task.FINE_TUNE: "scores",
}


def is_of_scores(kind: "pb.Task.Kind") -> bool:
    """Only such a sum has members without records: sites too small to hold any out."""
    return PAYLOADS[kind] == "scores"


def fewest_holders(kind: "pb.Task.Kind", min_sites: int) -> int:
    """How many members must have records.

    No site is sent a sum of scores, so none can subtract itself from it, and one fewer will do.
    The roster must still be full, or the coordinator could sum each pair and solve for the sites.
    """
    return min_sites - 1 if is_of_scores(kind) and min_sites > 2 else min_sites


def records_hiding(site: str, records: Mapping[str, int]) -> int:
    """Those that a site's own are among in a sum, once any one other site has subtracted itself."""
    others = (count for name, count in records.items() if name != site)
    return sum(records.values()) - max(others, default=0)


def fault_in(run: str, name: str, offer: pb.Offer) -> str | None:
    if (len(offer.identity), len(offer.key), len(offer.nonce)) != (
        KEY_BYTES,
        KEY_BYTES,
        NONCE_BYTES,
    ):
        return "a key or nonce of the wrong length"
    if not is_signed(offer.identity, key_statement(run, name, offer.key), offer.signature):
        return "a key that its identity has not signed for this run"
    if not is_usable(offer.key):
        return "a key that would hide nothing"
    if offer.records > limits.SITE_RECORDS:
        return f"more than {limits.SITE_RECORDS:,} records"
    return None


def are_distinct(offers: Mapping[str, pb.Offer]) -> bool:
    keys = {key for offer in offers.values() for key in (offer.identity, offer.key)}
    return len(keys) == 2 * len(offers)


def words_for(words: Words, roster: pb.Roster) -> Words:
    return words.widened() if any(own.is_wide for own in roster.members.values()) else words


def describe_roster(roster: pb.Roster) -> list[object]:
    """All that it says, in one order: a message's own bytes may differ between libraries."""
    return [roster.attempt] + [
        [name, own.identity.hex(), own.key.hex(), own.nonce.hex(), own.records, own.is_wide]
        for name, own in sorted(roster.members.items())
    ]
