"""Runs under masks: who may join them, what travels, and what a loss at any step costs."""

import logging
import struct
import threading
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from fedmix.report import write_report
from fedmix_client.site import sums
from fedmix_client.site.peers import own_identity, peer_line
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.sums import SiteSums
from fedmix_common.errors import InputError, RefusedError, WorkerError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.address import Address
from fedmix_server.progress.status_file import read_status
from support.federation import eventually, linear, model_hash
from support.pages import text_of
from support.sites import UNMASKED, join_all, sites_experiment, three_sites, write_site
from support.tap import Steps, Tap

FEDAVG = {"method.name": "fedavg"}
EVERYONE = ["east", "north", "west"]
PLANTING = """
import fedmix, torch

class Plant(fedmix.Method):
    def loss(self, model, x, y, client):
        return 0 * model(x).sum() + len(client.name) * 1.2345678

    def train(self, model, batches, client):
        super().train(model, batches, client)
        for weight in model.parameters():
            weight.data.fill_(len(client.name) * 0.12345678)
"""


@pytest.fixture
def data(tmp_path):
    return three_sites(tmp_path)


@pytest.fixture
def tap_on():
    taps = []

    def tap_on(server, on_message):
        taps.append(Tap(Address.parse(server.invite.address).port, on_message))
        return taps[-1].address

    yield tap_on
    for tap in taps:
        tap.close()


def finish(lab, data, settings, name="run", **options):
    server = lab.serve(sites_experiment(settings), name)
    join_all(server, data, **options)
    return server.finished()


def test_masks_leave_the_model_and_the_scores_as_they_were(lab, data, seeded_sites):
    masked = finish(lab, data, FEDAVG)
    plain = finish(lab, data, FEDAVG | {"aggregate.clip": 1e9}, "plain", policy=UNMASKED)
    torch.testing.assert_close(masked.weights(), plain.weights(), rtol=0, atol=1e-5)
    for one, other in zip(masked.metrics, plain.metrics, strict=True):
        assert one.loss == pytest.approx(other.loss, rel=1e-5) and one.accuracy == other.accuracy
        assert one.tensor_bytes["update"] == pytest.approx(other.tensor_bytes["update"], abs=200)


def test_sites_draw_their_batches_in_secret(lab, data):
    first, second = (finish(lab, data, FEDAVG | {"rounds": 1}, name) for name in "ab")
    assert model_hash(first.path) != model_hash(second.path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition.clients": 2}, r"2 sites \(partition.clients\).*--min-sites 2, which accepts"),
        ({"partition.clients": 1}, r"1 site \(partition.clients\).*--min-sites 1, which accepts"),
        ({"sites.quorum": 2}, "raise sites.quorum, or .*--min-sites 2"),
        ({"clients_per_round": 2}, "raise clients_per_round, or .*--min-sites 2"),
        ({"aggregate.rule": "median"}, "own update, for aggregate.rule.*--min-sites 1"),
        ({"aggregate.rule": "trimmed"}, "own update, for aggregate.rule.*--min-sites 1"),
        ({"aggregate.clip": 1.0}, "own update, for aggregate.clip.*--min-sites 1"),
        ({"aggregate.compress": "int8"}, "own update, for aggregate.compress.*--min-sites 1"),
        ({"aggregate.scaffold": True}, "own update, for aggregate.scaffold.*--min-sites 1"),
        ({"method.name": "examples/methods/krum.py:Krum"}, "method's aggregate.*--min-sites 1"),
    ],
)
def test_a_site_refuses_at_the_start_and_says_what_it_would_accept(
    lab, data, caplog, tap_on, settings, message
):
    server, seen = lab.serve(sites_experiment(settings)), []
    address = tap_on(server, lambda message: seen.append(message.WhichOneof("body")))
    method = settings.get("method.name")
    with pytest.raises(RefusedError, match=message) as refusal:
        server.worker(
            data=data["west"], policy=SitePolicy(), server=address, method=method
        ).result()
    assert refusal.value.exit_code == 4 and "description" not in seen
    assert str(refusal.value) in caplog.text  # the coordinator's owner learns why, too


def test_a_run_goes_on_once_every_site_accepts_it(lab, data):
    del data["west"]
    server = lab.serve(sites_experiment({"partition.clients": 2}))
    with pytest.raises(RefusedError):
        server.worker(name="east", data=data["east"], policy=SitePolicy()).result()
    join_all(server, data, policy=SitePolicy(min_sites=2))
    assert [each.clients for each in server.finished().metrics] == [2, 2, 2]


def test_sites_with_a_peers_file_sum_with_nobody_else(lab, data):
    lines = [peer_line(name, own_identity(name).public) + "\n" for name in data]
    (peers := lab.root / "peers").write_text("".join(lines))
    assert finish(lab, data, {"rounds": 1}, policy=SitePolicy(peers=peers)).metrics.count() == 1
    server = lab.serve(sites_experiment(), "other")
    server.worker(name="stranger", data=data.pop("west"))
    server.worker(name="east", data=data["east"])
    north = server.worker(name="north", data=data["north"], policy=SitePolicy(peers=peers))
    with pytest.raises(RefusedError, match=r"'stranger', but .*peers does not list"):
        north.result()
    assert server.rounds_done() == 0
    with pytest.raises(InputError, match="Cannot read the peers"):
        server.worker(data=data["north"], policy=SitePolicy(peers=lab.root / "typo")).result()


@pytest.mark.parametrize("is_masked", [True, False])
def test_planted_values_are_in_no_message_log_or_file(lab, data, caplog, tap_on, is_masked):
    """The run without masks shows that the search would find them."""
    caplog.set_level(logging.DEBUG, "fedmix")
    (lab.root / "plant.py").write_text(PLANTING)
    method, messages = f"{lab.root / 'plant.py'}:Plant", []
    settings = {"method.name": method, "model.name": "custom", "recipe": "plain", "rounds": 1}

    def zeroed(shape, classes):
        return linear(shape, classes).apply(lambda own: [p.data.zero_() for p in own.parameters()])

    experiment = sites_experiment(settings | ({} if is_masked else {"aggregate.clip": 1e9}))
    server = lab.serve(experiment, model=zeroed)
    address = tap_on(server, lambda message: messages.append(message.SerializeToString()))
    policy = SitePolicy() if is_masked else UNMASKED
    join_all(server, data, method=method, model=zeroed, server=address, policy=policy)
    folder = server.finished()
    files = [*folder.path.rglob("*"), *server.secrets.folder.rglob("*")]
    stored = [file.read_bytes() for file in files if file.is_file()]
    everything = b"".join([*messages, *stored, caplog.text.encode()])
    weight, loss = torch.tensor([5 * 0.12345678, 5 * 1.2345678]).tolist()  # north's
    word = int((torch.tensor(weight) * (2**26 / 3)).round())
    planted = [struct.pack("<2f", weight, weight), struct.pack("<d", loss)]
    assert [own in everything for own in planted] == [not is_masked] * 2
    assert struct.pack("<2i", word, word) not in everything and b"6.17283" not in everything
    assert next(iter(folder.metrics)).loss == pytest.approx(13 / 3 * 1.2345678)


def test_nothing_that_a_site_adds_to_any_sum_travels_bare(lab, data, monkeypatch, tap_on):
    bare, sent, apply_masks = [], [], sums.apply_masks

    def spy(words, masks):
        bare.append(words.buffer.tobytes())
        apply_masks(words, masks)

    monkeypatch.setattr(sums, "apply_masks", spy)
    server = lab.serve(sites_experiment({"rounds": 1, "personal.epochs": 1}))
    address = tap_on(server, sent.append)
    join_all(server, data, server=address)
    server.finished()
    uploads = [each for each in sent if isinstance(each, pb.WorkerMessage)]
    payloads = [own for each in uploads for own in each.result.payloads]
    assert {own.name for own in payloads} == {"statistics", "means", "update", "scores"}
    assert len(payloads) == len(bare)
    assert not any(each.result.loss for each in uploads)

    def pieces(content):
        return {content[start : start + 8] for start in range(0, len(content) - 7, 8)}

    travelled = set().union(*(pieces(each.chunk) for each in uploads))
    assert travelled and all(travelled.isdisjoint(pieces(own)) for own in bare)


def test_a_loss_at_every_message_repeats_no_key_and_opens_nothing_twice(
    lab, data, monkeypatch, tap_on, seeded_sites
):
    calm_steps, names = [], Steps()
    # The run does not wait for a site that is lost in the comparison, which is no sum.
    settings = {"rounds": 2, "train.epochs": 1, "sites.compare": False}
    calm = lab.serve(sites_experiment(settings), "calm")
    address = tap_on(calm, lambda message: calm_steps.append(names.of(message)))
    calm.worker(name="west", data=data["west"], server=address)
    join_all(calm, {name: data[name] for name in ("east", "north")})
    calm.finished()

    keys, offers, apply_masks = Counter(), {}, sums.apply_masks
    monkeypatch.setattr("fedmix_client.worker._REDIAL_SECONDS", 0.01)
    monkeypatch.setattr(sums, "apply_masks", lambda w, m: (keys.update(m), apply_masks(w, m)))

    def noting(step):
        def noted(self, argument):
            offers.setdefault(self._pending.offer.nonce, []).append(step.__name__)
            return step(self, argument)

        return noted

    for name in ("upload", "open"):
        monkeypatch.setattr(SiteSums, name, noting(getattr(SiteSums, name)))
    unstruck = set(calm_steps) - {None, "finish"}
    assert {"TRAIN task", "TRAIN UPLOAD result", "EVALUATE OPEN task"} <= unstruck

    def cut_once(message):
        if (step := names.of(message)) in unstruck:
            unstruck.remove(step)
            raise ConnectionError  # the message is lost, and so are the link and its keys

    server = lab.serve(sites_experiment(settings))
    server.worker(name="west", data=data.pop("west"), server=tap_on(server, cut_once))
    join_all(server, data)
    folder = server.finished()
    assert not unstruck and model_hash(folder.path) == model_hash(calm.folder.path)
    assert [(m.participants, sorted(m.sites)) for m in folder.metrics] == [(EVERYONE,) * 2] * 2
    assert set(keys.values()) == {1}  # a pair's key comes once with each sign
    assert all("open" not in steps[:-1] for steps in offers.values())
    assert any(steps[-3:] == ["upload", "upload", "open"] for steps in offers.values())


@pytest.mark.parametrize(("step", "trainings"), [("UPLOAD result", 1), ("OPEN result", 2)])
def test_a_quorum_goes_on_without_a_site_that_is_lost_in_a_sum(lab, data, tap_on, step, trainings):
    settings = FEDAVG | {"rounds": 1, "partition.clients": 4, "sites.quorum": 3}
    server, is_lost, lost, kept = lab.serve(sites_experiment(settings)), [], Steps(), Steps()

    def lose(message):
        if is_lost or lost.of(message) == f"TRAIN {step}":
            is_lost.append(True)
            raise ConnectionError

    seen, south = [], write_site(lab.root / "south.npz", [0, 3], seed=5)
    server.worker(name="south", data=south, server=tap_on(server, lose))
    address = tap_on(server, lambda message: seen.append(kept.of(message)))
    server.worker(name="west", data=data.pop("west"), server=address)
    join_all(server, data)
    (metrics,) = server.finished().metrics
    assert (metrics.participants, metrics.absent) == (EVERYONE, ["south"])
    assert (seen.count("TRAIN task"), seen.count("TRAIN UPLOAD task")) == (trainings, 2)


def test_a_site_that_is_lost_as_the_means_are_opened_is_awaited_even_by_a_quorum(lab, data, tap_on):
    settings = {"rounds": 1, "partition.clients": 4, "sites.quorum": 3}
    server, link, steps = lab.serve(sites_experiment(settings)), ["up"], Steps()

    def lose(message):
        if link[0] == "up" and steps.of(message) == "MEAN_SUMS OPEN result":
            link[0] = "down"
        if link[0] == "down":
            raise ConnectionError

    south = write_site(lab.root / "south.npz", [0, 3], seed=5)
    server.worker(name="south", data=south, server=tap_on(server, lose))
    join_all(server, data)
    eventually(lambda: "south to return" in (read_status(server.folder.path).waiting_for or ""))
    link[0] = "mended"
    assert next(iter(server.finished().metrics)).clients == 4 and server.folder.pool()


def test_a_quorum_does_not_wait_past_the_deadline_for_an_upload(lab, data, monkeypatch):
    over, upload = threading.Event(), SiteSums.upload

    def stalls(self, roster):
        if self._name == "south" and self._pending.task.kind == pb.Task.TRAIN:
            over.wait(60)
        return upload(self, roster)

    monkeypatch.setattr(SiteSums, "upload", stalls)
    rules = {"quorum": 3, "deadline": 3.0}
    settings = FEDAVG | {"rounds": 1, "partition.clients": 4, "sites": rules}
    server = lab.serve(sites_experiment(settings), on_round=lambda metrics: over.set())
    join_all(server, data | {"south": write_site(lab.root / "south.npz", [0, 3], seed=5)})
    assert next(iter(server.finished().metrics)).participants == EVERYONE


@pytest.mark.parametrize("wrong_seeds", [1, 3])
def test_a_sum_whose_masks_do_not_cancel_is_never_used(lab, data, monkeypatch, caplog, wrong_seeds):
    left, honest = [bytes(32)] * wrong_seeds, SiteSums.open

    def faulty(self, attempt):
        is_faulty = self._name == "west" and self._pending.task.id.round == 2 and left
        seed = honest(self, attempt)
        return left.pop() if is_faulty else seed

    monkeypatch.setattr(SiteSums, "open", faulty)
    server = lab.serve(sites_experiment(FEDAVG))
    join_all(server, data)
    if wrong_seeds == 1:
        first, _, last = server.finished().metrics
        assert last.loss < first.loss
        assert "did not cancel in round 2 (update), so that sum is discarded" in caplog.text
    else:
        with pytest.raises(WorkerError, match=r"did not cancel in round 2 \(update\), 3 times"):
            server.finished()
        assert server.folder.checkpoints.rounds()[-1] == 1


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("signature", bytes(64), "its identity has not signed"),
        ("nonce", b"", "wrong length"),
        ("records", 7, "it claims 7 records"),
        ("min_sites", 9, "it asks for 9 sites"),
    ],
)
def test_an_unsound_offer_never_reaches_the_other_sites(
    lab, data, monkeypatch, caplog, field, value, reason
):
    honest = SiteSums.offer

    def unsound(self, task, payloads, addend):
        offer = honest(self, task, payloads, addend)
        if self._name == "west" and task.kind == pb.Task.TRAIN:
            setattr(offer, field, value)
        return offer

    monkeypatch.setattr(SiteSums, "offer", unsound)
    folder = finish(lab, data, FEDAVG | {"rounds": 1, "sites.quorum": 2})
    assert next(iter(folder.metrics)).participants == ["east", "north"] and reason in caplog.text


@pytest.mark.parametrize("tiny", [["west"], ["north", "west"]])
def test_the_scores_of_two_sites_are_summed_but_not_those_of_one(lab, data, caplog, tiny):
    for seed, name in enumerate(tiny):
        data[name] = write_site(lab.root / f"tiny-{name}.npz", [2, 3], seed, records=30)
    folder = finish(lab, data, FEDAVG)
    last, is_summed = list(folder.metrics)[-1], len(tiny) == 1
    assert ("scores" in last.tensor_bytes) == bool(last.confusion) == is_summed
    assert bool(last.validation_loss) == is_summed
    assert last.accuracy == pytest.approx(fmean(own.accuracy for own in last.sites.values()))
    assert read_status(folder.path).score.unscored == tiny
    assert caplog.text.count("(east) are too few for --min-sites") == (0 if is_summed else 2)
    assert "held-out records" in text_of(write_report(folder).read_text())


def test_fifty_sites(lab):
    data = {f"site {n}": write_site(lab.root / f"{n}.npz", [n % 4], n, 80) for n in range(50)}
    policy = replace(SitePolicy(), min_sites=50)
    settings = {"partition.clients": 50, "rounds": 2, "stopping.holdout": 0}
    last = list(finish(lab, data, settings, policy=policy).metrics)[-1]
    assert (last.clients, len(last.sites)) == (50, 50) and last.accuracy > 0.8
