"""Connections that are late, slow, silent, dead or many."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import pytest
import torch
from torch import nn

from fedmix.event_loop import run_to_end
from fedmix.health import check_health
from fedmix_client import worker as worker_module
from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import InputError, RefusedError, UnreachableError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.address import Address
from fedmix_common.wire.experiment import encode_experiment
from fedmix_server.service import servicer
from fedmix_server.service.budget import UploadBudget
from support.federation import eventually, linear, small
from support.processes import fedmix
from support.puppet import PuppetCoordinator, PuppetWorker
from support.relay import Relay
from support.sites import sites_experiment, write_site

CUSTOM = {"model.name": "custom", "method.name": "fedavg", "recipe": "plain"}
ONE_TASK = CUSTOM | {"rounds": 1, "clients_per_round": 1}


def weighing(megabytes):
    def make(shape, classes):
        model = linear(shape, classes)
        model.ballast = nn.Parameter(torch.zeros(megabytes * 250_000))  # a buffer would go once
        return model

    return make


def test_workers_may_start_before_the_coordinator(lab, caplog):
    early = lab.serve(small())
    early.running.stop()
    worker = early.worker()
    eventually(lambda: "Waiting for the coordinator" in caplog.text)
    assert (
        lab.serve(small(), listen=Address.parse(early.invite.address)).finished().info().state
        == "finished"
    )
    worker.result()


def test_a_worker_gives_up_after_its_patience(lab):
    server = lab.serve(small())
    server.running.stop()
    with pytest.raises(UnreachableError, match="No coordinator has answered"):
        server.worker(patience=0.1).result()


def test_a_worker_that_comes_after_the_end_exits_cleanly(lab, monkeypatch, caplog):
    monkeypatch.setattr(worker_module, "_MARK_GRACE_SECONDS", 0)
    lab.train(small())
    caplog.clear()
    lab.start(worker_module.work(WorkerPlan(lab.root / "run-secrets/invite.json"))).result()
    assert "The run has finished." in caplog.messages
    assert "--await-extension" in caplog.text


@pytest.mark.parametrize("is_still_open", [True, False])
def test_a_worker_may_wait_for_an_extension(lab, monkeypatch, caplog, is_still_open):
    monkeypatch.setattr(worker_module, "_MARK_GRACE_SECONDS", 0)
    monkeypatch.setattr(worker_module, "_REDIAL_SECONDS", 0.05)
    lab.train(small())
    finished = lab.serve(small(), settle=1) if is_still_open else None
    plan = WorkerPlan(lab.root / "run-secrets/invite.json", device="cpu", await_extension=True)
    early = lab.start(worker_module.work(plan))
    eventually(lambda: "has not been extended yet" in caplog.text)
    if finished:
        finished.running.future.result(10)  # the dialling does not keep it open
    assert lab.serve(small({"rounds": 3})).finished().metrics.count() == 3
    early.result()


def test_a_link_that_breaks_in_every_transfer_uses_up_the_wait(lab, caplog):
    server = lab.serve(small(ONE_TASK), model=weighing(1))
    relay = Relay(server.invite.address, cut_after=200_000)
    with pytest.raises(UnreachableError, match=r"No progress has been made .* for 1 s"):
        server.worker(model=weighing(1), server=relay.address, patience=1).result()
    relay.close()
    assert caplog.text.count("Joined as") > 1


def test_a_link_that_is_cut_in_an_upload_is_no_failure_of_the_worker(lab, caplog):
    server = lab.serve(small(ONE_TASK), model=weighing(4))
    relay = Relay(server.invite.address, bytes_a_second=10e6)
    server.worker(model=weighing(4), server=relay.address)
    eventually(lambda: relay.carried > 5e6)
    relay.cut()
    assert server.finished().metrics.count() == 1
    relay.close()
    assert "worker-1 has left." in caplog.messages and "rejected" not in caplog.text


def test_time_at_rest_does_not_use_up_the_wait(lab):
    coordinator = PuppetCoordinator(lab.root / "invite.json")
    worker = lab.start(worker_module.work(WorkerPlan(lab.root / "invite.json", patience=1)))
    task = pb.Task(id=pb.TaskId(round=1), kind=pb.Task.TRAIN)
    welcome = pb.Welcome(name="w", experiment=encode_experiment(small()))
    for seconds in (0, 1.5):
        coordinator.accept()
        coordinator.send(welcome=welcome)
        coordinator.send(task=task)
        time.sleep(seconds)
        for _ in range(5):
            coordinator.send()
        coordinator.hang_up()
    coordinator.accept()
    coordinator.send(finish=pb.Finish())
    worker.result()
    coordinator.close()


def test_an_idle_worker_gets_pulses(lab, monkeypatch):
    monkeypatch.setattr(servicer, "PULSE_SECONDS", 0.01)
    puppet = PuppetWorker(lab.serve(small()).invite)
    puppet.next("welcome")
    assert [next(puppet.messages).ByteSize() for _ in range(20)] == [0] * 20
    puppet.close()


def test_the_coordinator_stays_for_a_worker_that_has_yet_to_hear_the_end(lab, monkeypatch):
    monkeypatch.setattr(servicer, "_GOODBYE_SECONDS", 0.5)
    lab.train(small())
    server = lab.serve(small(), settle=0.5)
    behind = PuppetWorker(server.invite)
    for _ in range(75):
        behind.send()
        time.sleep(0.02)
    assert not server.running.future.done()
    server.running.future.result(10)


@pytest.mark.slow
def test_a_site_finishes_a_round_of_4_mb_at_100_kb_a_second(lab, caplog):
    experiment = sites_experiment(ONE_TASK | {"partition.clients": 1})
    server = lab.serve(experiment, model=weighing(4))
    relay = Relay(server.invite.address, bytes_a_second=100_000)
    data = write_site(lab.root / "site.npz", [0, 1])
    site = server.worker(model=weighing(4), data=data, server=relay.address, patience=5)
    site.future.result(240)
    relay.close()
    assert server.finished().metrics.count() == 1 and relay.carried > 8e6
    assert caplog.text.count("Joined as") == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [Relay.mute, Relay.freeze])
@pytest.mark.parametrize("carried", [1e6, 41e6], ids=["download", "upload"])
def test_both_ends_notice_a_link_that_dies_in_a_transfer(lab, caplog, fault, carried):
    server = lab.serve(small(ONE_TASK), model=weighing(40))
    relay = Relay(server.invite.address, bytes_a_second=50e6)
    server.worker(model=weighing(40), server=relay.address)
    eventually(lambda: relay.carried > carried)
    fault(relay)
    relay.refuse()
    eventually(lambda: "has left" in caplog.text and "for the coordinator" in caplog.text, 15)
    relay.close()


@pytest.mark.slow
def test_a_worker_whose_python_stands_still_is_not_dropped(lab, caplog):
    (lab.root / "stuck.py").write_text(
        "import ctypes, torch\n"
        "ctypes.PyDLL(None).sleep(20)  # holds the GIL\n"
        "def make(shape, classes):\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))\n"
    )
    server = lab.serve(small(ONE_TASK), model=linear)
    invite, model = server.secrets.common_invite, f"{lab.root}/stuck.py:make"
    done = fedmix("client", "--invite", invite, "--model", model)
    assert (done.returncode, done.stderr.count("Joined as")) == (0, 1)
    assert "has left" not in caplog.text


@pytest.mark.slow
def test_a_worker_that_waits_for_room_to_upload_is_not_dropped(lab, monkeypatch, caplog):
    @asynccontextmanager
    async def late_room(_budget, _size):
        await asyncio.sleep(20)
        yield

    monkeypatch.setattr(UploadBudget, "room_for", late_room)
    lab.train(small(ONE_TASK), model=weighing(40))
    assert caplog.text.count("Joined as") == 1


def test_names_go_to_the_systems_resolver_from_python_too(lab):
    invite = lab.serve(small()).secrets.probe_invite
    script = (
        "import sys, pathlib, grpc, fedmix.health as h, fedmix.event_loop as e;"
        "invite = h.Invite.read(pathlib.Path(sys.argv[1]));"
        "e.run_to_end(h.check_health(invite, invite.address.replace('127.0.0.1', 'localhost')))"
    )
    tracing = {"GRPC_VERBOSITY": "INFO", "GRPC_TRACE": "cares_resolver,event_engine_dns"}
    environment = {k: v for k, v in os.environ.items() if k != "GRPC_DNS_RESOLVER"} | tracing
    done = subprocess.run(
        [sys.executable, "-c", script, invite], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Native" in done.stderr and "c-ares" not in done.stderr


@pytest.mark.parametrize("address", ["0.0.0.0:8470", "[::]:8470"])
def test_a_wildcard_address_gets_advice(lab, address):
    with pytest.raises(InputError, match="nobody can dial it"):
        lab.serve(small()).worker(server=address).result()


def test_proxy_variables_are_ignored(lab, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    server = lab.serve(small())
    server.worker(patience=2).result()
    assert server.finished().info().state == "finished"


def test_health_answers_beside_100_idle_workers(lab):
    invite = lab.serve(small()).invite
    idle = [PuppetWorker(invite, host="one") for _ in range(100)]
    assert sorted(puppet.next("welcome").slot for puppet in idle) == list(range(100))
    run_to_end(check_health(invite))
    for puppet in idle:
        puppet.close()


def test_a_health_check_with_a_wrong_token_is_refused(lab):
    invite = lab.serve(small()).invite
    with pytest.raises(RefusedError, match="does not accept this invite"):
        run_to_end(check_health(invite.model_copy(update={"token": "wrong"})))


def test_a_silent_worker_stays_while_both_ends_of_a_dead_link_notice(lab, caplog):
    """One test for both, since each has to outlast the keepalive."""
    is_training = []

    class Slow(nn.Linear):
        def forward(self, x):
            if self.training and not is_training:
                is_training.append(True)
                eventually(lambda: "Waiting for the coordinator" in caplog.text, 30)
                eventually(lambda: "muted-2 has left" in caplog.text, 30)
                time.sleep(4)
            return super().forward(x.flatten(1))

    def make(shape, classes):
        return Slow(64, classes)

    server = lab.serve(small({"model.name": "custom", "method.name": "fedavg"}), model=make)
    slow = server.worker(model=make, name="slow")
    eventually(lambda: is_training)
    relay = Relay(server.invite.address)
    server.worker(model=make, name="muted", server=relay.address)
    eventually(lambda: "Joined as muted-2" in caplog.text)
    relay.mute()
    assert next(iter(server.finished().metrics)).workers == ["slow-1"]
    slow.result()
    relay.close()
    assert "slow-1 has left" not in caplog.text
    assert "Waiting for training in round 1: 4 clients, on slow-1." in caplog.messages
