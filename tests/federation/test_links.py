"""Connections that are late, silent, dead or many."""

import time

import pytest
from torch import nn

from fedmix.event_loop import run_to_end
from fedmix.health import check_health
from fedmix_client import worker as worker_module
from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import InputError, RefusedError, UnreachableError
from fedmix_common.wire.address import Address
from support.federation import eventually, small
from support.puppet import PuppetWorker
from support.relay import Relay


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
