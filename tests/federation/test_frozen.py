"""What training cannot change goes to each worker once, and is stored once."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedmix
from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.errors import InputError, StorageError
from fedmix_common.models import build_model
from fedmix_common.tensors.codec import pack
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import header_of, messages_of
from fedmix_common.wire.experiment import encode_experiment
from support.federation import eventually, model_hash, small
from support.puppet import PuppetCoordinator, PuppetWorker
from support.relay import Relay

BASE = {"1.weight", "1.bias"}
BASE_BYTES = 4 * (64 * 16 + 16)


def frozen_body(shape, classes):
    body = nn.Linear(64, 16).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.BatchNorm1d(16), nn.Linear(16, classes))


def other_start(shape, classes):
    """As on a worker that lacks the pretrained weights."""
    model = frozen_body(shape, classes)
    model[1].weight.zero_()
    return model


def experiment(rounds=2):
    settings = {"model.name": "custom", "method.name": "fedavg", "train.batch_size": 23}
    return small(settings | {"rounds": rounds, "aggregate.momentum": 0.5})


def first_weights(make):
    return build_model(experiment(), load_benchmark(experiment(), None).schema, make).state_dict()


def base_bytes(folder):
    return sum(metrics.tensor_bytes.get("base", 0) for metrics in folder.metrics)


def test_only_trained_tensors_and_changing_buffers_travel_in_each_round(lab):
    server = lab.serve(experiment(3), model=frozen_body)
    puppet = PuppetWorker(server.invite).ready(fingerprint=server.plan.benchmark.fingerprint)
    while isinstance(task := puppet.next("task", "finish"), pb.Task):
        held = puppet.held["model"]
        total = torch.zeros(sum(own.numel() for own in held.values()), dtype=torch.int64)
        puppet.answer(task, {"sum": total}, records=4 * 23)
    puppet.close()
    assert server.finished().metrics.count() == 3
    assert puppet.received == ["base", "model", "model", "model"]
    assert puppet.held["base"].keys() == BASE
    assert held.keys() == first_weights(frozen_body).keys() - BASE and "2.running_mean" in held


def test_the_base_is_stored_once_and_is_in_no_checkpoint(lab):
    folder = lab.train(experiment(), workers=2, model=frozen_body)
    assert safetensors.torch.load_file(folder.path / "base.safetensors").keys() == BASE
    stored = safetensors.torch.load_file(max(folder.path.glob("checkpoints/*")))
    names = {key.partition("/")[2] for key in stored}
    assert names == first_weights(frozen_body).keys() - BASE


def test_a_worker_trains_on_the_coordinators_base_and_gets_it_once(lab):
    server = lab.serve(experiment(3), model=frozen_body)
    server.worker(model=other_start)
    folder, calm = server.finished(), lab.train(experiment(3), "calm", model=frozen_body)
    assert model_hash(folder.path) == model_hash(calm.path) and base_bytes(folder) == BASE_BYTES


def test_a_worker_that_reconnects_keeps_its_base(lab, caplog):
    def cut(metrics):
        if metrics.round == 1:
            relay.cut()
            eventually(lambda: caplog.text.count("has joined") == 2)

    server = lab.serve(experiment(4), model=frozen_body, on_round=cut)
    relay = Relay(server.invite.address)
    server.worker(model=other_start, server=relay.address)
    folder, calm = server.finished(), lab.train(experiment(4), "calm", model=frozen_body)
    relay.close()
    assert model_hash(folder.path) == model_hash(calm.path) and base_bytes(folder) == BASE_BYTES


def test_a_base_with_another_hash_is_refused(lab):
    coordinator, weights = PuppetCoordinator(lab.root / "invite.json"), first_weights(frozen_body)
    lab.start(work(WorkerPlan(lab.root / "invite.json", model=frozen_body, device="cpu")))
    coordinator.accept()
    coordinator.send(welcome=pb.Welcome(name="w", experiment=encode_experiment(experiment())))
    assert next(coordinator.messages).HasField("ready")
    base = pack({name: weights.pop(name) for name in BASE})
    digest = base.digest()
    base.buffer[0] ^= 1
    for name, flat in {"base": base, "model": pack(weights)}.items():
        (only,) = messages_of(pb.CoordinatorMessage(payload=header_of(name, flat.layout)), flat)
        coordinator.send(payload=only.payload, chunk=only.chunk)
    task = {"clients": ["client-0"], "payloads": ["base", "model"], "base": digest}
    coordinator.send(task=pb.Task(id=pb.TaskId(round=1), kind=pb.Task.TRAIN, **task))
    assert "does not have the hash" in next(coordinator.messages).failure.message
    coordinator.close()


def test_a_resumed_run_takes_its_base_from_the_folder(lab):
    lab.train(experiment(2), model=frozen_body)
    resumed = lab.train(experiment(4), model=other_start)
    calm = lab.train(experiment(4), "calm", model=frozen_body)
    assert model_hash(resumed.path) == model_hash(calm.path)
    assert [each.test_loss for each in resumed.metrics] == [each.test_loss for each in calm.metrics]


def test_a_damaged_base_is_named(lab):
    path = lab.train(experiment(2), model=frozen_body).path / "base.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(StorageError, match=r"base\.safetensors is missing or damaged"):
        lab.train(experiment(3), model=frozen_body)


@pytest.mark.parametrize("lost", ["base.safetensors", "model.safetensors"])
def test_the_whole_model_comes_from_the_final_file_or_from_a_checkpoint(lab, lost):
    folder = lab.train(experiment(), model=frozen_body)
    final = safetensors.torch.load((folder.path / "model.safetensors").read_bytes())
    assert torch.equal(final["1.weight"], first_weights(frozen_body)["1.weight"])
    (folder.path / lost).unlink()
    model = fedmix.load_model(folder.path, other_start)
    torch.testing.assert_close(dict(model.state_dict()), final, rtol=0, atol=0)
    np.savez(lab.root / "x.npz", x=np.random.default_rng(0).integers(0, 17, (30, 1, 8, 8), "uint8"))
    wanted = model(model.read_inputs(lab.root / "x.npz")).argmax(1).tolist()
    found = fedmix.predict(folder.path, lab.root / "x.npz", other_start)
    assert [each.prediction for each in found] == [model.class_names[index] for index in wanted]
    assert len(set(wanted)) > 1


class Centring(nn.Linear):
    """Keeps a running mean in a parameter that takes no gradients, from its `late`th pass on."""

    def __init__(self, shape, classes, late=0):
        super().__init__(64, classes)
        self.centre = nn.Parameter(torch.zeros(64), requires_grad=False)
        self.late = late

    def forward(self, x):
        if self.training:
            self.late -= 1
            if self.late < 0:
                self.centre.lerp_(x.flatten(1).mean(0), 0.5)
        return super().forward(x.flatten(1) - self.centre)


def test_a_frozen_tensor_that_a_pass_changes_still_travels(lab):
    folder = lab.train(experiment(), model=Centring)
    assert folder.weights()["centre"].any() and base_bytes(folder) == 0


def test_a_frozen_tensor_that_changes_only_later_is_named_and_not_lost(lab):
    with pytest.raises(InputError, match="Training changed centre"):
        lab.train(experiment(), model=lambda shape, classes: Centring(shape, classes, late=3))
