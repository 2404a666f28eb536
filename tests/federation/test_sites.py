"""Sites runs: private data, quorums, and sites that come and go."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.errors import InputError, RefusedError, WorkerError
from fedmix_common.wire.address import Address
from fedmix_common.wire.invite import Invite
from support.federation import eventually, linear, small
from support.puppet import PuppetWorker
from support.sites import UNMASKED, join_all, sites_experiment, three_sites, write_site


@pytest.fixture
def data(tmp_path):
    return three_sites(tmp_path)


class Hook(nn.Module):
    """Calls `action` on each training batch."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        return self.action(x) if self.training else x


def hooked(action):
    return lambda shape, classes: linear(shape, classes).append(Hook(action))


def test_rehearsal_names_a_site_that_sends_larger_groups(lab, data, caplog):
    server = lab.serve(
        sites_experiment({"rounds": 1, "means.kind": "groups", "means.rehearse": 0.1})
    )
    policy = replace(UNMASKED, allow_rehearsal=True)
    server.worker(name="north", data=data.pop("north"), policy=replace(policy, min_group=20))
    join_all(server, data, policy=policy)
    server.finished()
    assert [line.split()[0] for line in caplog.messages if "rehearsal gains" in line] == ["north"]


def test_sites_that_each_lack_classes_learn_them_all(lab, data):
    test_set = write_site(lab.root / "test.npz", [0, 1, 2, 3], seed=9)
    server = lab.serve(sites_experiment({"rounds": 8, "data.path": str(test_set)}))
    join_all(server, data)
    last = list(server.finished().metrics)[-1]
    assert last.participants == sorted(last.sites) == ["east", "north", "west"]
    assert min(last.accuracy, last.sites_accuracy) > 0.9
    pooled = sum(each.accuracy * each.records for each in last.sites.values())
    assert last.sites_accuracy == pytest.approx(
        pooled / sum(s.records for s in last.sites.values())
    )


def test_a_site_may_join_late_and_return(lab, data):
    settings = {"rounds": 10**6, "sites": {"quorum": 2, "deadline": 2.0}, "data.classes": [*"0123"]}
    server = lab.serve(sites_experiment(settings))

    def latest():
        metrics = list(server.folder.metrics)
        return metrics[-1].participants if metrics else None

    late = data.pop("west")
    join_all(server, data)
    for _ in range(2):
        eventually(lambda: latest() == ["east", "north"])
        west = server.worker(name="west", data=late)
        eventually(lambda: latest() == ["east", "north", "west"])
        west.stop()


def test_a_round_closes_at_the_deadline_without_a_stalled_site(lab, data):
    experiment = sites_experiment(
        {"rounds": 1, "model.name": "custom", "sites": {"quorum": 2, "deadline": 2.0}}
    )
    server = lab.serve(experiment, model=linear)
    north = server.worker(name="north", data=data.pop("north"), model=linear)
    stalled = PuppetWorker(server.invite, name="stalled", site_key="k")
    stalled.send(description=described(lab, experiment))
    server.worker(name="east", data=data["east"], model=linear)
    stalled.next("schema")
    stalled.ready(records=50).next("cancel")
    north.result()
    stalled.close()
    assert next(iter(server.finished().metrics)).participants == ["east", "north"]


def described(lab, experiment):
    path = write_site(lab.root / "puppet.npz", [0, 1], seed=7)
    return Site(path, SitePolicy(), experiment, dry=True).describe().model_dump_json()


def test_under_a_quorum_a_site_with_nan_is_named_and_left_out(lab, data, caplog):
    server = lab.serve(sites_experiment({"model.name": "custom", "sites.quorum": 2}), model=linear)
    server.worker(name="west", data=data.pop("west"), model=hooked(lambda x: x * torch.nan))
    join_all(server, data, model=linear)
    folder = server.finished()
    assert [each.participants for each in folder.metrics] == [["east", "north"]] * 3
    assert "west, round 1:" in caplog.text
    assert all(tensor.isfinite().all() for tensor in folder.weights().values())


def test_an_error_at_every_site_ends_the_run(lab, data):
    server = lab.serve(sites_experiment({"model.name": "custom"}), model=linear)
    join_all(server, data, model=hooked(lambda x: x[:, 99]))
    with pytest.raises(WorkerError, match="IndexError"):
        server.finished()


def test_an_absurd_record_count_is_turned_away(lab, data):
    experiment = sites_experiment({"partition.clients": 1})
    liar = PuppetWorker(lab.serve(experiment).invite, site_key="k")
    liar.send(description=described(lab, experiment))
    liar.next("schema")
    assert "claims 1,000,000,000,000 records" in liar.ready(records=10**12).next("finish").message


def test_sites_carry_on_after_the_coordinator_restarts(lab, data):
    reached = threading.Event()
    experiment = sites_experiment({"rounds": 30})
    server = lab.serve(experiment, on_round=lambda metrics: reached.set())
    sites = join_all(server, data)
    assert reached.wait(60)
    server.running.stop()
    assert server.rounds_done() < 30
    folder = lab.serve(experiment, listen=Address.parse(server.invite.address)).finished()
    assert [(each.round, each.clients) for each in folder.metrics] == [
        (n + 1, 3) for n in range(30)
    ]
    for site in sites:
        site.result()


def test_hidden_means_need_consent(lab, data):
    server = lab.serve(sites_experiment({"method.layer": "relu1"}))
    with pytest.raises(RefusedError, match="--allow-hidden-means"):
        server.worker(data=data["west"], policy=UNMASKED).result()
    join_all(server, data, policy=replace(UNMASKED, allow_hidden_means=True))
    assert [each.clients for each in server.finished().metrics] == [3, 3, 3]


def test_what_is_wrong_with_a_sites_files_stays_at_the_site(lab, caplog):
    (lab.root / "patient-list.csv").write_text("label\n")
    with pytest.raises(InputError, match="patient-list"):
        lab.serve(sites_experiment()).worker(data=lab.root / "patient-list.csv").result()
    assert "could not start" in caplog.text and "patient-list" not in caplog.text


def test_a_worker_of_the_wrong_kind_is_told_so(lab, data):
    with pytest.raises(InputError, match="needs --data"):
        lab.serve(sites_experiment()).worker().result()
    with pytest.raises(InputError, match="benchmark run"):
        lab.serve(small(), "other").worker(data=data["west"]).result()


def test_the_one_site_that_differs_is_sent_away_and_may_come_back(lab, data):
    np.savez(lab.root / "odd.npz", x=np.random.default_rng(0).random((50, 9)), y=np.arange(50) % 2)
    server = lab.serve(sites_experiment())
    odd, mended = server.worker(name="west", data=lab.root / "odd.npz"), data.pop("west")
    join_all(server, data)
    with pytest.raises(InputError, match=r"different kinds of data.*\(9,\) at 'west'"):
        odd.result()
    server.worker(name="west", data=mended)
    assert [each.clients for each in server.finished().metrics] == [3, 3, 3]


def test_with_clipping_a_claim_of_many_records_buys_little(lab):
    settings = {"rounds": 1, "method.name": "fedavg", "aggregate.clip": 100.0, "model.name": "mlp"}
    server = lab.serve(sites_experiment(settings))
    sites = scripted_sites(lab, server, {"a": 100, "b": 100, "liar": 10**8})
    for name, (site, records) in sites.items():
        task, base = site.next("task"), site.held["model"]
        update = site.no_change()
        update["head.bias"] += name == "liar"
        site.answer(task, update, records=records)
    for _ in ("validation", "test"):
        for name, (site, _) in sites.items():
            site.answer_with_no_scores(site.next("task"), name)
    for site, _ in sites.values():
        site.next("finish")
        site.close()
    moved = server.finished().weights()["head.bias"] - base["head.bias"]
    assert moved.tolist() == pytest.approx([1000 / 1200] * 2)


def test_a_wild_mean_is_tamed_and_leaves_with_its_revoked_site(lab):
    settings = {"partition.clients": 2, "sites.quorum": 1, "evaluate_every": 9, "means.fold": 1}
    settings |= {"means.kind": "groups", "aggregate.clip": 100.0}  # so nothing needs masks
    server = lab.serve(sites_experiment(settings))
    (honest, _), (wild, _) = scripted_sites(lab, server, {"honest": 100, "wild": 100}).values()
    for site, value in ((honest, 1.0), (wild, 1e5)):
        site.answer(site.next("task"), {"x": torch.full((1, 4), value), "y": torch.ones(1, 2) / 2})
    task = honest.next("task")
    assert sorted(honest.held["pool"]["x"][:, 0].tolist()) == [1, 20]
    server.secrets.revoke("wild")
    wild.next("finish")
    honest.answer(task, honest.no_change(), records=100)
    honest.next("task")
    assert honest.held["pool"]["x"][:, 0].tolist() == [1]


def scripted_sites(lab, server, records):
    invites = {name: Invite.read(server.secrets.issue(name)) for name in records}
    sites = {name: PuppetWorker(invite, site_key="k") for name, invite in invites.items()}
    for site in sites.values():
        site.send(description=described(lab, server.plan.experiment))
    with ThreadPoolExecutor(len(sites)) as pool:  # the statistics need an answer from each
        list(pool.map(lambda site: site.next("schema"), sites.values()))
    for name, site in sites.items():
        site.ready(records=records[name])
    return {name: (site, records[name]) for name, site in sites.items()}
