"""Replayed steps, which are CUDA graphs on a GPU, must give exactly what the usual steps give."""

import itertools
import random
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedmix_client.engines.device_cache import DeviceCache
from fedmix_client.engines.eager import take_step
from fedmix_client.engines.replay import cuda_graph, replayer
from fedmix_client.engines.replay.batch_feeder import BatchFeeder
from fedmix_client.engines.replay.screening import Unrepeatable
from fedmix_client.engines.replay.tape import Tape
from fedmix_client.engines.replica import Replica
from fedmix_common.data.records import Means, Records, Subset
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.context import StepContext
from fedmix_common.methods.mixing import FedMix
from fedmix_common.methods.targets import Targets
from fedmix_common.models import build_model
from support.networks import CARRIED, DIFFERENTIATED, Custom, applying, around
from support.tiny import Trainer, random_subset, schema_of, subset_of, train, trainer_of

CPU = torch.device("cpu")
IMAGES = schema_of((2, 6, 6), 3, "image")
POOL = Means(torch.linspace(-1, 1, 288).view(4, 2, 6, 6), torch.eye(3)[[0, 1, 2, 0]])
NETWORKS = CARRIED | DIFFERENTIATED
EVERYTHING = {
    **{"train.lr": 0.1, "train.lr_decay": 0.5, "train.momentum": 0.5, "train.weight_decay": 0.01},
    **{"train.logit_adjust": True, "train.epochs": 1, "method.mu": 0.1, "recipe": "plain"},
}


def history(make, settings, replay, schema=IMAGES, pool=POOL, shares=None, **options):
    """Two rounds, each with its own client, rate, weights and ragged last batch."""
    experiment = from_keys(EVERYTHING | settings | {"train.engine": "auto" if replay else "eager"})
    model = build_model(experiment, schema, make and (lambda shape, classes: make()))
    trainer = Trainer(experiment, schema, lambda: model, **options)
    shares = shares or [random_subset(count, (2, 6, 6), 3, count) for count in (16, 27)]
    results, everyone = [], dict(zip("ab", shares, strict=True))
    for number, client in enumerate(everyone, 1):
        results.append(train(trainer, everyone[client], pool, everyone, client, number))
        trainer.load(results[-1][0])
    return results, trainer.is_replaying


def assert_same(make, settings, replayed, **data):
    found, is_replaying = history(make, settings, True, **data)
    torch.testing.assert_close(found, history(make, settings, False, **data)[0], rtol=0, atol=0)
    assert is_replaying == replayed


@pytest.mark.parametrize(
    "name",
    ["relu, pool", "functional", "dropout", "residual", "lstm states", "partly frozen", "gru"],
)
def test_models_are_replayed_bit_for_bit(name):
    assert_same(NETWORKS[name], {}, replayed=True)


@pytest.mark.parametrize(
    "settings",
    [
        *({"method.name": name} for name in ("fedavg", "localmix", "globalmix", "naivemix")),
        {"method.expand": "loss", "train.augment": True},
        {"method.layer": "0", "means.source": "own"},
        {"train.precision": "bf16"},
    ],
    ids=str,
)
def test_methods_are_replayed_bit_for_bit(settings):
    assert_same(CARRIED["dropout"], settings, replayed=True)


@pytest.mark.parametrize("method", ["fedavg", "fedmix"])
def test_text_is_replayed_bit_for_bit(method, monkeypatch):
    monkeypatch.setattr("fedmix_client.engines.tuning._WIDE_RNN", 1000)  # as on a GPU
    tokens = torch.randint(3, (30, 3), generator=torch.Generator().manual_seed(0))
    shares = [subset_of(part[:, :2], part[:, 2]) for part in tokens.split(15)]
    pool = Means(torch.full((1, 2, 3), 1 / 3), torch.eye(3)[:1])
    settings = {"model.name": "lstm", "method.name": method}
    assert_same(None, settings, True, schema=schema_of((2,), 3, "text"), pool=pool, shares=shares)


def counting():
    def forward(m, x):
        m.calls += m.training
        return x * (m.calls > 20)

    return applying(forward, calls=0)


def counting_elsewhere():
    calls = itertools.count()
    return applying(lambda m, x: x * (1 + next(calls) / 100))


# Each would pass a comparison of a few steps, or all but would.
UNREPEATABLE = {
    "branch on a value": lambda: applying(lambda m, x: x if x.sum() < 1e9 else -x),
    "list": lambda: applying(lambda m, x: x if x.sum().tolist() < 1e9 else -x),
    "numpy": lambda: applying(lambda m, x: x if x.detach().numpy().sum() < 1e9 else -x),
    "mask": lambda: applying(lambda m, x: x * x[x < 1e9].mean()),
    "python's draws": lambda: applying(lambda m, x: x if random.random() < 2 else -x),
    "numpy's draws": lambda: applying(lambda m, x: x if np.random.rand() < 2 else -x),
    "own draws": lambda: applying(
        lambda m, x: x if m.rng.random() < 2 else -x, rng=np.random.default_rng(0)
    ),
    "hook": DIFFERENTIATED["hooked"],
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_model_whose_python_may_vary_is_always_run(name):
    assert_same(UNREPEATABLE[name], {"method.name": "fedavg"}, replayed=False)


@pytest.mark.parametrize("make", [counting, counting_elsewhere])
def test_a_model_that_counts_its_calls_is_always_run(make):
    assert not history(make, {"method.name": "fedavg"}, True)[1]


def with_stale_inputs(monkeypatch):
    monkeypatch.setattr(replayer._Recording, "__call__", lambda self, *inputs: self.run())


def with_frozen_draws(monkeypatch):
    function = Tape.function

    def frozen(tape):
        run, draws = function(tape), torch.get_rng_state()
        return lambda: torch.set_rng_state(draws) or run()

    monkeypatch.setattr(Tape, "function", frozen)


def failing_midway(monkeypatch):
    function = Tape.function
    monkeypatch.setattr(Tape, "function", lambda tape: lambda: function(tape)().view(2))


@pytest.mark.parametrize("spoil", [with_stale_inputs, with_frozen_draws, failing_midway])
def test_a_faulty_recording_is_refused_and_leaves_no_trace(spoil, monkeypatch):
    spoil(monkeypatch)
    assert_same(lambda: around(nn.BatchNorm2d(4), nn.Dropout(0.3)), {}, replayed=False)


def test_a_failed_attempt_does_not_change_a_later_client():
    def make():
        return around(nn.Dropout(0.3), Custom(lambda m, x: x if torch.rand(1) < 0.5 else x.tanh()))

    fresh, used = (trainer_of(EVERYTHING, IMAGES, make)[0] for _ in range(2))
    share = random_subset(60, (2, 6, 6), 3)
    train(used, share, POOL, client="b")
    torch.testing.assert_close(train(used, share, POOL), train(fresh, share, POOL), rtol=0, atol=0)


@pytest.mark.parametrize("expand", ["logits", "loss"])
@pytest.mark.parametrize("name", ["lenet5", "lstm"])
def test_a_step_on_another_device_needs_nothing_from_the_host(name, expand):
    """The meta device stands in for a GPU: it holds no values for the host to read."""
    is_text, meta = name == "lstm", torch.device("meta")
    schema = schema_of((2,), 3, "text") if is_text else IMAGES
    experiment = from_keys(EVERYTHING | {"model.name": name})
    replica = Replica(experiment, schema, build_model(experiment, schema).to(meta), "fp32")
    client, loss = StepContext(replica.task, replica.class_counts), FedMix(0.1, expand=expand).loss
    with meta:
        x = torch.zeros(4, *schema.input_shape, dtype=torch.long if is_text else None)
        foreign = torch.zeros(1, 2, 3) if is_text else x[:1]
        own, total, log_prior, own_part = torch.zeros(4, 4, 3)
    targets = Targets(own, total, foreign, log_prior, own_part)
    take_step(replica, client, loss, x, targets)  # finds the mix point, as before any recording
    tape = Tape(lambda: take_step(replica, client, loss, x, targets), meta)
    assert tape.obstacle is None
    assert Tape(lambda: x + torch.ones(()), meta).obstacle.endswith("a tensor on cpu")


@pytest.fixture
def cuda_calls(monkeypatch):
    """Stands in for the few calls that capturing makes to CUDA, and lists them."""
    calls = []

    graph = SimpleNamespace(
        capture_begin=lambda *_, **__: calls.append("begin"),
        capture_end=lambda: calls.append("end"),
        replay=lambda: calls.append("replay"),
    )
    fakes = {
        "CUDAGraph": lambda: graph,
        "graph_pool_handle": object,
        "get_sync_debug_mode": lambda: "usual",
        "set_sync_debug_mode": calls.append,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return calls


def test_a_capture_follows_a_warm_up(cuda_calls):
    loss = torch.zeros(())
    replay = cuda_graph.Graphs().capture(lambda: cuda_calls.append("step") or loss, CPU)
    assert replay() is replay() is loss
    assert ", ".join(cuda_calls) == "step, warn, step, usual, begin, step, end, replay, replay"


def wait_for_the_gpu(calls):
    """As torch does, in whichever thread waits."""
    if calls[-1:] == ["warn"]:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def test_a_step_that_waits_for_the_gpu_is_not_captured(cuda_calls):
    with pytest.raises(Unrepeatable, match="waits"):
        cuda_graph.Graphs().capture(lambda: wait_for_the_gpu(cuda_calls), CPU)
    assert cuda_calls == ["warn", "usual"]


def test_another_thread_may_wait_for_the_gpu_during_a_warm_up(cuda_calls):
    evaluated = []

    def step():
        other = threading.Thread(target=lambda: evaluated.append(wait_for_the_gpu(cuda_calls)))
        other.start()
        other.join()

    cuda_graph.Graphs().capture(step, CPU)
    assert len(evaluated) == 3
    assert cuda_calls == ["warn", "usual", "begin", "end"]


def test_a_failed_capture_is_followed_by_one_that_ends(cuda_calls):
    def step():
        if "begin" in cuda_calls:
            raise RuntimeError("not permitted when stream is capturing")

    with pytest.raises(RuntimeError, match="not permitted"):
        cuda_graph.Graphs().capture(step, CPU)
    assert cuda_calls[-4:] == ["begin", "end", "begin", "end"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method.name": "fedavg", "train.logit_adjust": False},
        {"method.name": "localmix"},
        {"means.rehearse": 0.1, "means.group_size": 10},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["dropout", "residual"])
def test_steps_fed_from_the_device_are_the_usual_ones(name, settings, monkeypatch):
    shares = [random_subset(count, (2, 6, 6), 3, count) for count in (46, 77)]
    wanted = history(CARRIED[name], settings, False, shares=shares)[0]
    feed, fed = BatchFeeder.__call__, []
    monkeypatch.setattr(BatchFeeder, "__call__", lambda *given: fed.append(1) or feed(*given))
    found = history(CARRIED[name], settings, True, shares=shares, lanes=1, at_once=3)[0]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert len(fed) == 2


def side_by_side(make, lanes):
    """Clients of unequal sizes, in two rounds. Also returns how many lanes they took."""
    trainer, _ = trainer_of(EVERYTHING, IMAGES, make, lanes=lanes)
    shares = [random_subset(count, (2, 6, 6), 3, count) for count in (30, 47, 12, 25, 3)]
    results = []
    for number in (1, 2):
        jobs = [trainer.job(str(len(each)), number, each, POOL) for each in shares]
        results.append(trainer.train_all(jobs))
        trainer.load(results[-1]["30"][0])
    return results, len(trainer.engine.lanes)


@pytest.mark.parametrize(
    ("make", "lanes"),
    [
        (lambda: around(nn.BatchNorm2d(4), nn.Dropout(0.3)), 3),
        (UNREPEATABLE["python's draws"], 1),
    ],
)
def test_clients_side_by_side_get_the_weights_that_they_get_alone(make, lanes):
    draws = torch.get_rng_state()
    together, taken = side_by_side(make, 3)
    torch.testing.assert_close(together, side_by_side(make, 1)[0], rtol=0, atol=0)
    assert taken == lanes
    assert torch.equal(draws, torch.get_rng_state())


def test_a_factory_that_returns_one_module_gets_one_lane():
    model = CARRIED["dropout"]()
    assert side_by_side(lambda: model, 3)[1] == 1


def test_only_a_clients_own_rows_are_kept_on_the_device_and_only_while_they_fit():
    windows = torch.arange(100, dtype=torch.uint8).unfold(0, 4, 1)
    records = Records(windows, torch.arange(len(windows)))
    first, second, third = (Subset(records, torch.tensor([at + 7, at, 90])) for at in range(3))
    cache = DeviceCache(CPU, room=20)
    kept = cache.subset("a", first)
    assert kept.records.x.untyped_storage().nbytes() == 12
    assert cache.subset("a", first) is kept
    assert cache.subset("b", second) is second
    replaced = cache.subset("a", third)
    assert replaced is not third
    for copy, share in ((kept, first), (replaced, third)):
        torch.testing.assert_close(vars(copy.take(slice(None))), vars(share.take(slice(None))))
