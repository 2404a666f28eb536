"""Whatever a worker sends, the model is that of a run without it."""

import pytest
import torch
from torch import nn

from fedmix_common import limits
from fedmix_common.errors import DivergedError, WorkerError
from fedmix_common.wire import fedmix_pb2 as pb
from support.federation import Lab, eventually, model_hash, small
from support.puppet import PuppetWorker

EXPERIMENT = small({"clients_per_round": 1})


@pytest.fixture(scope="module")
def clean_hash(tmp_path_factory):
    return model_hash(Lab(tmp_path_factory.mktemp("clean")).train(EXPERIMENT).path)


def puppet_for(server, **hello):
    return PuppetWorker(server.invite, **hello).ready(fingerprint=server.plan.benchmark.fingerprint)


def first(state, edit):
    name = min(state)
    return state | {name: edit(state[name])}


def stale(task, **changes):
    old = pb.Task()
    old.CopyFrom(task)
    old.id.MergeFrom(pb.TaskId(**changes))
    return old


BAD_UPDATES = {
    "NaN or infinity": lambda task, state: (task, first(state, lambda t: t * torch.nan), {}),
    "holds NaN or inf": lambda task, state: (task, first(state, lambda t: t + torch.inf), {}),
    "too far": lambda task, state: (task, first(state, lambda t: t + 1e20), {}),
    "'extra' is unknown": lambda task, state: (task, state | {"extra": torch.ones(1)}, {}),
    "is missing": lambda task, state: (task, dict(list(state.items())[1:]), {}),
    "is float32[1]": lambda task, state: (task, first(state, lambda t: torch.ones(1)), {}),
    "is float64": lambda task, state: (task, first(state, torch.Tensor.double), {}),
    "cut 4 bytes short": lambda task, state: (task, state, {"cut": -4}),
    "claims 1,000,000,000,000": lambda task, state: (task, state, {"records": 10**12}),
    "claims 0": lambda task, state: (task, state, {"records": 0}),
    "its loss is nan": lambda task, state: (task, state, {"loss": torch.nan}),
    "stale, for round 7": lambda task, state: (stale(task, round=7), state, {}),
    "stale, for round 1": lambda task, state: (stale(task, run="another"), state, {}),
}


@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_is_rejected_and_named(lab, caplog, clean_hash, reason):
    server = lab.serve(EXPERIMENT)
    puppet = puppet_for(server)
    means = puppet.next("task")
    bystander = PuppetWorker(server.invite, name="bystander")  # so the puppet is not the last hope
    bystander.next("welcome")
    puppet.send(failure=pb.Failure(id=means.id, message="not yet"))
    honest = server.worker()
    # The puppet has been idle for longest once the honest worker has made the means.
    task, state, fields = BAD_UPDATES[reason](puppet.next("task"), puppet.no_change())
    puppet.answer(task, state, **{"records": 23, **fields})
    puppet.send(chunk=b"")
    eventually(lambda: any("puppet-1" in line and reason in line for line in caplog.messages))
    puppet.close()
    bystander.close()
    assert model_hash(server.finished().path) == clean_hash
    honest.result()


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.full((5, 1, 8, 8), torch.nan), "holds NaN"),
        (torch.full((5, 1, 8, 8), 1e30), "a value past"),
        (torch.zeros(5, 3, 8, 8), "not float32[5, 1, 8, 8]"),
        (torch.zeros(500, 1, 8, 8), "500 means of 115 records"),
    ],
)
def test_a_bad_mean_is_rejected_and_named(lab, caplog, clean_hash, x, reason):
    server = lab.serve(EXPERIMENT)
    puppet = puppet_for(server)
    task = puppet.next("task")
    server.worker()
    eventually(lambda: "worker-2 has joined" in caplog.text)
    puppet.answer(task, {"x": x, "y": torch.full((len(x), 10), 0.1)})
    eventually(lambda: any("puppet-1" in line and reason in line for line in caplog.messages))
    puppet.close()
    assert model_hash(server.finished().path) == clean_hash


def test_a_large_pool_is_sent_once_and_the_model_once_a_round(lab):
    experiment = small({"partition.records_per_client": None, "aggregate.clip": 1.0})
    server = lab.serve(experiment)
    puppet, subsets = puppet_for(server), server.plan.benchmark.clients
    puppet.answer(puppet.next("task"), {"x": torch.ones(9, 1, 8, 8), "y": torch.ones(9, 10)})
    while isinstance(task := puppet.next("task", "finish"), pb.Task):
        puppet.answer(task, puppet.no_change(), records=len(subsets[task.clients[0]]))
    puppet.close()
    assert puppet.received == ["model", "pool", "model"]


def test_a_worker_with_other_data_is_turned_away(lab):
    puppet = PuppetWorker(lab.serve(EXPERIMENT).invite).ready(fingerprint="other")
    assert "data differs" in puppet.next("finish").message


def test_a_message_past_the_limit_ends_only_its_connection(lab, clean_hash):
    server = lab.serve(EXPERIMENT)
    puppet = puppet_for(server)
    puppet.next("task")
    puppet.send(chunk=bytes(limits.MESSAGE_BYTES + 1))
    with pytest.raises(Exception, match="larger than max"):
        puppet.next("finish")
    server.worker()
    assert model_hash(server.finished().path) == clean_hash


def test_workers_past_the_limit_are_told_so(lab, monkeypatch):
    monkeypatch.setattr(limits, "WORKERS", 1)
    invite = lab.serve(EXPERIMENT).invite
    (inside := PuppetWorker(invite)).next("welcome")
    assert "is full" in PuppetWorker(invite).next("finish").message
    inside.close()


def test_a_pool_past_the_limit_is_refused_before_it_is_made(lab, monkeypatch):
    monkeypatch.setattr(limits, "POOL_BYTES", 10_000)
    with pytest.raises(Exception, match=r"115 means would take .* Raise means\.group_size"):
        lab.train(small({"means.group_size": 1}))


class FailsInTraining(nn.Linear):
    def forward(self, x):
        if self.training:
            raise RuntimeError("out of luck\x1b[2J")
        return super().forward(x.flatten(1))


def test_an_error_on_every_worker_ends_the_run_with_that_error(lab):
    def make(shape, classes):
        return FailsInTraining(64, classes)

    server = lab.serve(small({"model.name": "custom"}), model=make)
    workers = [server.worker(model=make) for _ in range(2)]
    with pytest.raises(WorkerError, match="RuntimeError: out of luck") as raised:
        server.finished()
    assert "\x1b" not in str(raised.value) and server.folder.info().state == "failed"
    with pytest.raises(WorkerError):
        workers[0].result()


def test_divergence_names_its_cause_and_keeps_the_last_good_checkpoint(lab):
    with pytest.raises(DivergedError, match=r"train\.lr.*checkpoint, of round \d+, is kept"):
        lab.train(small({"rounds": 50, "train.lr": 30.0}))
    folder = lab.serve(small({"rounds": 50, "train.lr": 30.0})).folder
    assert all(tensor.isfinite().all() for tensor in folder.weights().values())
