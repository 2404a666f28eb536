"""Each example method, against numbers worked out on a tiny model."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.replica import Job
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.context import ServerContext, Update
from fedmix_common.methods.custom import MethodFile
from support.federation import small

EXAMPLES = Path(__file__).parents[2] / "examples" / "methods"
NAMES = ["FedLC", "Moon", "FedSAM", "FedNova", "Krum", "FedBN"]


def spec(name):
    return f"{EXAMPLES / name.lower()}.py:{name}"


def method(name, **options):
    return MethodFile(spec(name)).make(options)


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows)
    return layer


def train(own, make_model, x, y, state=None, **settings):
    """One client's round at a rate of 1, in one batch unless the settings say otherwise."""
    keys = {"recipe": "plain", "train.epochs": 1, "train.batch_size": len(y)}
    experiment = from_keys(keys | {f"train.{key}": value for key, value in settings.items()})
    schema = DataSchema(
        kind="array", input_shape=(len(x[0]),), classes=("0", "1"), mean=(0,), std=(1,)
    )
    subset = Subset(Records(torch.tensor(x), torch.tensor(y)), torch.arange(len(y)))
    job, results = Job("a", 1, subset, own, experiment.train, 1.0, state=state or {}), []
    engine = make_engine(experiment, schema, make_model, torch.device("cpu"))
    engine.train([job], lambda _, trained: results.append(trained), lambda: False)
    return results[0]


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def test_fedlc():
    # Counts of 16 and 1 give margins of 1/2 and 1, so class 0 gets sigmoid(1/2) at zero weights.
    trained = train(
        method("FedLC", tau=1.0), partial(linear, [0.0], [0.0]), [[1.0]] * 17, [0] * 16 + [1]
    )
    p = sigmoid(0.5)
    assert trained.loss == pytest.approx(-(16 * math.log(p) + math.log(1 - p)) / 17)
    assert trained.model.weight.flatten().tolist() == pytest.approx(
        [16 / 17 - p, p - 16 / 17], 1e-5
    )


def test_moon():
    def make():
        return nn.Sequential(linear([1.0], [0.0]), linear([0.0, 0.0], [0.0, 0.0]))

    # z is (1, 0), as the global model's is. The last model's is (0, 1), so the cosines are 1 and 0.
    previous = {"0.weight": torch.tensor([[0.0], [1.0]]), "1.weight": torch.zeros(2, 2)}
    trained = train(method("Moon", mu=3.0, temperature=0.5), make, [[1.0]], [0], previous)
    assert trained.loss == pytest.approx(math.log(2) - 3 * math.log(sigmoid(2)))
    assert trained.state["0.weight"].flatten().tolist() == pytest.approx([1, -3 * 2 * sigmoid(-2)])
    assert train(method("Moon", mu=3.0), make, [[1.0]], [0]).loss == pytest.approx(4 * math.log(2))


def test_fedsam():
    # The gradient at 0 is (-1/2, 1/2), so the worst weights nearby are rho (-1, 1) / sqrt(2).
    trained = train(method("FedSAM", rho=1.0), partial(linear, [0.0], [0.0]), [[1.0]], [0])
    step = sigmoid(math.sqrt(2))
    assert trained.model.weight.flatten().tolist() == pytest.approx([step, -step])
    assert trained.loss == pytest.approx(-math.log(sigmoid(2 * step)))


@pytest.mark.parametrize(("momentum", "a"), [(0.0, 3), (0.5, 1 + 1.5 + 1.75)])
def test_fednova_counts_its_steps(momentum, a):
    own, make = method("FedNova", momentum=momentum), partial(linear, [0.0], [0.0])
    assert train(own, make, [[1.0]], [0], epochs=3).extras["a"] == pytest.approx(a)


def aggregate(own, start, *updates):
    weights = {"w": torch.tensor([start])}
    made = [Update("", n, {"w": torch.tensor([delta])}, extras) for n, delta, extras in updates]
    return own.aggregate(weights, made, ServerContext(1, 1.0, {}, weights, {}))["w"].item()


def test_fednova():
    # The mean is 4 steps. A step moves one client by 2 and the other by 1: 1.25 on average.
    assert aggregate(method("FedNova"), 10.0, (1, 2.0, {"a": 1}), (3, 5.0, {"a": 5})) == 15


@pytest.mark.parametrize(("m", "wanted"), [(1, 11), (2, 10.5)])
def test_krum(m, wanted):
    # With two neighbours each, the scores are 10, 5, 13, 41 and many thousands.
    updates = [(1, delta, {}) for delta in (0.0, 1.0, 3.0, 6.0, 100.0)]
    assert aggregate(method("Krum", f=1, m=m), 10.0, *updates) == wanted


def with_batch_norm(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, momentum=None), nn.Linear(64, classes))


def test_fedbn(lab):
    settings = {"method.name": spec("FedBN"), "model.name": "custom", "clients_per_round": 5}
    server = lab.serve(small(settings | {"train.batch_size": 23}), model=with_batch_norm)
    server.worker(model=with_batch_norm, method=spec("FedBN"))
    state, benchmark = server.finished().checkpoints.newest(), server.plan.benchmark
    assert {each.name for each in state.weights.layout} == {"2.weight", "2.bias"}
    for name, subset in benchmark.clients.items():
        own_mean = benchmark.schema.standardise(subset.take(slice(None)).x).flatten(1).mean(0)
        torch.testing.assert_close(state.clients[name]["local/1.running_mean"], own_mean)
        assert state.clients[name]["local/1.num_batches_tracked"] == 2


@pytest.mark.parametrize("name", NAMES)
def test_each_learns_in_a_real_run(lab, name):
    settings = {"method.name": spec(name), "rounds": 6, "partition.kind": "iid", "train.lr": 0.2}
    server = lab.serve(small(settings | {"clients_per_round": 5, "train.epochs": 3}))
    server.worker(method=spec(name))
    assert list(server.finished().metrics)[-1].accuracy > 0.5
