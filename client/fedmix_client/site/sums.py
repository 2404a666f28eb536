"""A site's half of a masked sum: it offers a value, uploads it under masks, and opens it once."""

import hashlib
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from fedmix_client.site.membership import check_members, check_records, refuse_unmasked
from fedmix_client.site.peers import Peers, own_identity, peer_line
from fedmix_client.site.policy import SitePolicy
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import DivergedError, MembershipError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.addend import Addend, Member
from fedmix_common.masking.keys import KEY_BYTES, ExchangeKey, derive_key, key_statement
from fedmix_common.masking.masks import apply_masks
from fedmix_common.masking.roster import (
    NONCE_BYTES,
    PAYLOADS,
    are_distinct,
    describe_roster,
    fault_in,
    words_for,
)
from fedmix_common.masking.words import Words
from fedmix_common.tensors.codec import layout_of
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.errors import printable

log = logging.getLogger("fedmix")

# The base is known by the hash that it was checked against. A method's message differs by site.
_UNHASHED = ("base", "message")


@dataclass
class _Pending:
    task: pb.Task
    addend: Addend
    words: Words
    offer: pb.Offer
    shown: dict[str, str]  # the hash of each payload that the value was made from
    attempt: int = 0  # the last roster's, as are the members and the seed
    members: Sequence[Member] = ()
    seed: bytes = b""


class SiteSums:
    """For one connection. Nothing that the coordinator sends is trusted."""

    def __init__(self, policy: SitePolicy, experiment: Experiment, welcome: pb.Welcome) -> None:
        self._policy, self._name = policy, welcome.name
        self._most_members = experiment.partition.clients
        self._peers = Peers(Path(policy.peers) if policy.peers else None)
        self._identity = own_identity(welcome.name)
        log.info("Its identity is %s", printable(peer_line(welcome.name, self._identity.public)))
        self._key = ExchangeKey(secrets.token_bytes(KEY_BYTES))
        self._terms = {"experiment": _hash(welcome.experiment), "method": welcome.method}
        self._digests: WeakKeyDictionary[FlatTensors, str] = WeakKeyDictionary()
        self._pending: _Pending | None = None

    def agree_on(self, schema: DataSchema) -> None:
        self._terms["schema"] = _hash(schema.model_dump(mode="json"))
        self._pending = None

    def refuse_unmasked(self, what: str) -> None:
        refuse_unmasked(self._policy, f"each site's own {what}")

    def offer(self, task: pb.Task, payloads: Mapping[str, FlatTensors], addend: Addend) -> pb.Offer:
        self._pending = None
        words = addend.words or Words.for_addends(layout_of(addend.tensors), self._most_members)
        is_wide = words.misfit(addend.tensors) is not None
        if is_wide and (misfit := words.widened().misfit(addend.tensors)):
            raise DivergedError(f"{misfit}, which cannot be summed.")
        offer = pb.Offer(
            identity=self._identity.public,
            key=self._key.public,
            signature=self._identity.sign(key_statement(task.id.run, self._name, self._key.public)),
            nonce=secrets.token_bytes(NONCE_BYTES),
            records=addend.records,
            min_sites=self._policy.min_sites,
            is_wide=is_wide,
        )
        shown = {name: self._digest(own) for name, own in payloads.items() if name not in _UNHASHED}
        self._pending = _Pending(task, addend, words, offer, shown)
        return offer

    def upload(self, roster: pb.Roster) -> dict[str, FlatTensors]:
        """A later roster gets new masks, and the earlier upload can then never be opened."""
        pending = self._pending
        if pending is None or roster.attempt <= pending.attempt:
            raise _lie("asks for an upload that is not due")
        pending.attempt, pending.seed = roster.attempt, b""
        pending.members = self._checked_members(pending, roster)
        pending.addend.check(pending.members)
        words, seed = words_for(pending.words, roster), secrets.token_bytes(KEY_BYTES)
        share = pending.offer.records / sum(member.records for member in pending.members)
        masked = words.encode(pending.addend.tensors, share if words.is_mean else 1.0)
        apply_masks(masked, [(seed, 1), *self._pair_masks(pending, words, roster)])
        pending.seed = seed
        return {PAYLOADS[pending.task.kind]: masked}

    def open(self, attempt: int) -> bytes:
        """The seed of the site's own mask. The value is forgotten, so it is never masked again."""
        pending, self._pending = self._pending, None
        if pending is None or not pending.seed or attempt != pending.attempt:
            raise _lie("asks to open a sum that is not the last, or is open already")
        pending.addend.commit(pending.members)
        return pending.seed

    def _checked_members(self, pending: _Pending, roster: pb.Roster) -> list[Member]:
        offers = dict(sorted(roster.members.items()))
        if offers.get(self._name) != pending.offer:
            raise _lie("sent a roster without this site's offer")
        if len(offers) > self._most_members:
            raise _lie("sent a roster of more sites than the run has")
        for name, offer in offers.items():
            if fault := fault_in(pending.task.id.run, name, offer):
                raise _lie(f"sent a roster in which {name!r} has {fault}")
        if not are_distinct(offers):
            raise _lie("sent a roster in which two sites have the same key")
        records = {name: own.records for name, own in offers.items()}
        check_members(self._policy, pending.task.kind, records)
        # The statistics of a whole federation show before its first round that it is too small.
        is_whole = pending.task.kind == pb.Task.STATISTICS and len(offers) == self._most_members
        if pending.task.kind == pb.Task.TRAIN or is_whole:
            check_records(self._policy, self._name, records)
        self._peers.check({n: own.identity for n, own in offers.items() if n != self._name})
        return [Member(name, own.identity.hex(), own.records) for name, own in offers.items()]

    def _pair_masks(
        self, pending: _Pending, words: Words, roster: pb.Roster
    ) -> list[tuple[bytes, int]]:
        """Sites that were shown different things make masks that do not cancel."""
        task = pending.task
        asked = [task.id.run, task.id.round, task.kind, task.request, task.base, pending.shown]
        context = _hash([self._terms, asked, words.describe(), describe_roster(roster)])
        purpose = f"fedmix pair mask/{context}".encode()
        return [
            (derive_key(self._key.shared_with(own.key), purpose), 1 if self._name < name else -1)
            for name, own in roster.members.items()
            if name != self._name
        ]

    def _digest(self, payload: FlatTensors) -> str:
        if payload not in self._digests:
            self._digests[payload] = payload.digest()
        return self._digests[payload]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _lie(what: str) -> MembershipError:
    return MembershipError(
        f"The coordinator {what}. An honest one never does, so this site stops. Tell the other "
        "sites' owners."
    )
