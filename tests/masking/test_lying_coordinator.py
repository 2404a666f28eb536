"""Whatever a coordinator shows the sites, it gets a refusal, a failed sum, or the agreed sum."""

from dataclasses import replace

import pytest
import torch

from fedmix_client.site.peers import own_identity, peer_line
from fedmix_client.site.policy import SitePolicy
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import RefusedError
from fedmix_common.masking.addend import Addend
from fedmix_common.masking.keys import ExchangeKey, Identity, key_statement
from fedmix_common.tensors.codec import pack
from fedmix_common.wire import fedmix_pb2 as pb
from support.sums import opened, roster_of, site, task, words_of

ADDENDS = {name: Addend({"x": torch.tensor([10**n])}, 20) for n, name in enumerate("abcd")}
WORDS = words_of(ADDENDS["a"])


@pytest.fixture
def sites():
    return {name: site(name) for name in "abc"}


def finish(sites, rosters):
    """Each site gets its own of `rosters`."""
    pairs = list(zip(sites.values(), rosters, strict=True))
    uploads = [own.upload(roster) for own, roster in pairs]
    return opened(WORDS, uploads, [own.open(roster.attempt) for own, roster in pairs])


def forged(name, key=None, identity=None):
    identity, key = identity or Identity(bytes(32)), key or ExchangeKey(bytes(32)).public
    signature = identity.sign(key_statement("run", name, key))
    return pb.Offer(
        identity=identity.public, key=key, signature=signature, nonce=bytes(16), records=20
    )


def changed(roster, attempt=None, **members):
    members = {name: own for name, own in (dict(roster.members) | members).items() if own}
    return pb.Roster(attempt=attempt or roster.attempt, members=members)


def test_an_honest_one_gets_the_sum(sites):
    assert finish(sites, [roster_of(sites, ADDENDS)] * 3)["x"].item() == 111


def test_a_swapped_key_is_refused(sites):
    roster = roster_of(sites, ADDENDS)
    roster.members["b"].key = ExchangeKey(bytes(32)).public
    with pytest.raises(RefusedError, match="'b' has a key that its identity has not signed"):
        sites["a"].upload(roster)


def test_a_key_from_another_run_or_name_is_refused(sites):
    for offer in (site("b").offer(task("old"), {}, ADDENDS["b"]), forged("d")):
        with pytest.raises(RefusedError, match="has not signed"):
            sites["a"].upload(changed(roster_of(sites, ADDENDS), b=offer))


def test_a_key_that_hides_nothing_is_refused(sites):
    with pytest.raises(RefusedError, match="would hide nothing"):
        sites["a"].upload(changed(roster_of(sites, ADDENDS), b=forged("b", key=bytes(32))))


def test_a_sites_own_key_under_another_name_is_refused(sites):
    roster = roster_of(sites, ADDENDS)
    with pytest.raises(RefusedError, match="same key"):
        sites["a"].upload(changed(roster, b=forged("b", roster.members["a"].key)))


def test_a_swapped_identity_is_refused_by_a_site_that_has_met_the_real_one(sites):
    finish(sites, [roster_of(sites, ADDENDS)] * 3)
    sites["a"] = site("a")  # a new process
    with pytest.raises(RefusedError, match=r"'b' has another identity.*fedmix identity --accept"):
        sites["a"].upload(changed(roster_of(sites, ADDENDS), b=forged("b")))


@pytest.mark.parametrize("name", ["b", "invented", "b "])
def test_with_peers_a_swapped_or_invented_site_is_refused_at_first_sight(sites, tmp_path, name):
    lines = [peer_line(each, own_identity(each).public) for each in "bc"]
    (tmp_path / "peers").write_text("\n".join(lines))
    sites["a"] = site("a", SitePolicy(peers=tmp_path / "peers"))
    with pytest.raises(RefusedError, match=r"does not list|cannot be told apart"):
        sites["a"].upload(changed(roster_of(sites, ADDENDS), **{name: forged(name)}))
    assert finish(sites, [roster_of(sites, ADDENDS)] * 3)["x"].item() == 111


def test_a_roster_of_two_is_refused_even_if_it_is_padded_with_an_empty_site(sites):
    for third in (None, sites["c"].offer(task(), {}, replace(ADDENDS["c"], records=0))):
        with pytest.raises(RefusedError, match=r"only 2 sites.*--min-sites 2"):
            sites["a"].upload(changed(roster_of(sites, ADDENDS), c=third))


@pytest.mark.parametrize("records", [(20, 20), (20, 0, 0)])
def test_scores_need_a_full_roster_and_another_site_with_records(sites, records):
    scoring = task(kind=pb.Task.EVALUATE)
    offers = {
        name: sites[name].offer(scoring, {}, replace(ADDENDS[name], records=count))
        for name, count in zip(sites, records, strict=False)
    }
    with pytest.raises(RefusedError, match="joins no sum of fewer than 3"):
        sites["a"].upload(pb.Roster(attempt=1, members=offers))


def test_a_site_is_not_given_a_larger_share_than_it_offered(sites):
    roster = roster_of(sites, ADDENDS)
    roster.members["a"].records = 10**6
    with pytest.raises(RefusedError, match="without this site's offer"):
        sites["a"].upload(roster)


def test_split_rosters_give_no_sum(sites):
    whole = roster_of(sites | {"d": site("d")}, ADDENDS)
    small = changed(whole, d=None)
    assert finish(sites, [small, small, whole]) is None


@pytest.mark.parametrize("field", ["attempt", "records", "nonce"])
def test_rosters_that_differ_in_anything_give_no_sum(sites, field):
    roster = roster_of(sites, ADDENDS)
    other = changed(roster, attempt=2 if field == "attempt" else 1)
    if field != "attempt":
        setattr(other.members["b"], field, {"records": 1, "nonce": bytes(16)}[field])
    assert finish(sites, [other, roster, roster]) is None


@pytest.mark.parametrize(
    "what", ["model", "pool", "base", "round", "kind", "request", "experiment", "method", "schema"]
)
def test_sites_that_were_shown_different_things_give_no_sum(sites, what):
    payloads = {name: pack({"w": torch.zeros(3)}) for name in ("model", "pool")}
    if what in ("experiment", "method"):
        sites["a"] = site("a", **{what: "other"})
    if what == "schema":
        sites["a"].agree_on(DataSchema.model_construct(classes=("x", "y")))
    tasks = {"base": task(base="x"), "round": task(number=2), "request": task(request="x")}
    tasks["kind"] = task(kind=pb.Task.EVALUATE)
    odd = payloads | ({what: pack({"w": torch.ones(3)})} if what in payloads else {})
    offers = {name: own.offer(task(), payloads, ADDENDS[name]) for name, own in sites.items()}
    offers["a"] = sites["a"].offer(tasks.get(what, task()), odd, ADDENDS["a"])
    assert finish(sites, [pb.Roster(attempt=1, members=offers)] * 3) is None


def test_a_sum_that_lacks_a_member_does_not_open(sites):
    roster = roster_of(sites, ADDENDS)
    uploads = [sites[name].upload(roster) for name in "ab"]
    assert opened(WORDS, uploads, [sites[name].open(1) for name in "ab"]) is None


def test_a_replayed_roster_is_refused(sites):
    roster = roster_of(sites, ADDENDS)
    sites["a"].upload(roster)
    with pytest.raises(RefusedError, match="not due"):
        sites["a"].upload(roster)
    roster_of(sites, ADDENDS)
    with pytest.raises(RefusedError, match="without this site's offer"):
        sites["a"].upload(changed(roster, attempt=2))


def test_an_opened_value_is_never_masked_or_opened_again(sites):
    roster = roster_of(sites, ADDENDS)
    finish(sites, [roster] * 3)
    with pytest.raises(RefusedError, match="not due"):
        sites["a"].upload(changed(roster, attempt=2))
    with pytest.raises(RefusedError, match="open already"):
        sites["a"].open(1)


def test_a_site_that_is_falsely_said_to_have_left_is_not_found_by_subtraction(sites):
    everyone = sites | {"d": site("d")}
    first = roster_of(everyone, ADDENDS)
    uploads = [own.upload(first) for own in everyone.values()]
    second = changed(first, attempt=2, d=None)
    later = [own.upload(second) for own in sites.values()]
    seeds = [own.open(2) for own in sites.values()]
    assert opened(WORDS, later, seeds)["x"].item() == 111
    assert opened(WORDS, uploads, [*seeds, everyone["d"].open(1)]) is None


def test_only_the_last_accepted_roster_opens(sites):
    for second in ({}, {"c": None}):
        roster = roster_of(sites, ADDENDS)
        sites["a"].upload(roster)
        try:
            sites["a"].upload(changed(roster, attempt=2, **second))
        except RefusedError:
            assert second
        with pytest.raises(RefusedError, match="not the last"):
            sites["a"].open(1 + bool(second))


def test_no_seed_leaves_until_the_members_are_recorded(sites):
    def refuse(members):
        raise RefusedError(" ".join(member.name for member in members))

    sites["a"].upload(roster_of(sites, ADDENDS | {"a": replace(ADDENDS["a"], commit=refuse)}))
    with pytest.raises(RefusedError, match="a b c"):
        sites["a"].open(1)
