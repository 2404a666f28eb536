"""Whole runs over real gRPC."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.models import build_model
from fedmix_server.rounds.cohort import choose_cohort
from support.federation import model_hash, small


def smooth(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, classes))


def plain_loop(experiment, loss_of):
    """FedAvg in plain PyTorch. With whole-client batches and one mean, it draws nothing."""
    data = load_benchmark(experiment, None)
    model = build_model(experiment, data.schema, smooth)
    records = {name: subset.take(slice(None)) for name, subset in data.clients.items()}
    inputs = {name: data.schema.standardise(each.x) for name, each in records.items()}
    mean_x = torch.stack([x.mean(0) for x in inputs.values()]).mean(0)
    labels = [functional.one_hot(each.y, 10).float().mean(0) for each in records.values()]
    for number in range(1, experiment.rounds + 1):
        cohort = choose_cohort(experiment.seed, number, records, experiment.clients_per_round)
        total = sum(len(records[name]) for name in cohort)
        average = dict.fromkeys(model.state_dict(), 0)
        for name in cohort:
            local = copy.deepcopy(model)
            optimiser = torch.optim.SGD(local.parameters(), lr=0.5 * 0.9 ** (number - 1))
            for _ in range(experiment.train.epochs):
                optimiser.zero_grad()
                loss_of(local, inputs[name], records[name].y, mean_x, sum(labels) / 5).backward()
                optimiser.step()
            for key, value in local.state_dict().items():
                average[key] += value * len(records[name]) / total
        model.load_state_dict(average)
    return model.state_dict()


def fedavg(model, x, y, mean_x, mean_y):
    return functional.cross_entropy(model(x), y)


def printed_fedmix(model, x, y, mean_x, mean_y, lam=0.2):
    scaled = ((1 - lam) * x).requires_grad_()
    logits = model(scaled)
    local = (1 - lam) * functional.cross_entropy(logits, y)
    (slope,) = torch.autograd.grad(local, scaled, create_graph=True)
    foreign = lam * functional.cross_entropy(logits, mean_y.expand(len(y), -1))
    return local + foreign + lam * (slope * mean_x).sum()


@pytest.mark.parametrize(
    ("settings", "loss_of"),
    [
        ({"method.name": "fedavg"}, fedavg),
        ({"method.expand": "loss", "method.lam": 0.2, "means.fold": 5}, printed_fedmix),
    ],
)
def test_a_federation_equals_a_plain_loop(lab, settings, loss_of):
    experiment = small(
        {
            "rounds": 3,
            "model.name": "custom",
            "partition": {"kind": "dirichlet", "records_per_client": None},
            "train": {"batch_size": 2000, "epochs": 2, "lr": 0.5, "lr_decay": 0.9},
            **settings,
        }
    )
    folder = lab.train(experiment, workers=2, model=smooth)
    torch.testing.assert_close(folder.weights(), dict(plain_loop(experiment, loss_of)))


def test_scaffold_equals_the_published_algorithm(lab):
    settings = {"rounds": 4, "model.name": "custom", "method.name": "fedavg"}
    train = {"batch_size": 2000, "epochs": 3, "lr": 0.5, "lr_decay": 1.0}
    experiment = small(settings | {"train": train, "aggregate.scaffold": True})
    data = load_benchmark(experiment, None)
    model = build_model(experiment, data.schema, smooth)
    x = parameters_to_vector(model.parameters()).detach()
    own, shared = dict.fromkeys(data.clients, 0.0), 0.0
    for number in range(1, 5):
        ends, before = [], shared
        for name in choose_cohort(experiment.seed, number, own, experiment.clients_per_round):
            y, records = x, data.clients[name].take(slice(None))
            for _ in range(3):
                vector_to_parameters(y, model.parameters())
                loss = fedavg(model, data.schema.standardise(records.x), records.y, None, None)
                gradient = parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()]))
                y = y - 0.5 * (gradient - own[name] + before)
            renewed = own[name] - before + (x - y) / (3 * 0.5)
            shared, own[name] = shared + (renewed - own[name]) / len(own), renewed
            ends.append(y)
        x = torch.stack(ends).mean(0)
    vector_to_parameters(x, model.parameters())
    found = lab.train(experiment, workers=2, model=smooth).weights()
    torch.testing.assert_close(found, dict(model.state_dict()))


VARIANTS = [
    {"method.name": "fedavg"},
    {"method.name": "fedprox"},
    {"method.name": "localmix"},
    {"method.name": "naivemix"},
    {"method.name": "globalmix"},
    {"method.name": "fedmix"},
    {"method.expand": "loss"},
    {"method.expand": "none"},
    {"method.mu": 0.1},
    {"method.layer": "1"},
    {"method.layer": "1", "method.name": "naivemix"},
    {"means.group_size": 5},
    {"means.group_size": 5, "means.grouping": "class"},
    {"means.group_size": 5, "means.rehearse": 0.1},
    {"means.noise": 0.1},
    {"means.fold": 2},
    {"means.source": "own"},
    {"means.source": "noise"},
    {"means.epsilon": 4.0},
    {"train.augment": True},
    {"train.precision": "bf16"},
    {"recipe": "tuned"},
    {"aggregate.optimiser": "adam"},
    {"aggregate.optimiser": "yogi"},
    {"aggregate.scaffold": True},
    {"aggregate.rule": "median"},
    {"aggregate.clip": 0.01},
    {"aggregate.compress": "bf16"},
    {"aggregate.compress": "int8"},
]


def with_dropout(input_shape, classes):
    return smooth(input_shape, classes).insert(3, nn.Dropout(0.2))


def test_each_variant_gives_its_own_weights_on_any_number_of_workers(lab):
    seen = {}
    for index, settings in enumerate(VARIANTS):
        experiment = small({"model.name": "custom", **settings})
        alone, shared = (
            model_hash(lab.train(experiment, f"{index}-{n}", n, with_dropout).path) for n in (1, 3)
        )
        assert alone == shared, settings
        assert seen.setdefault(alone, settings) is settings, (settings, seen[alone])


def test_with_every_client_below_the_cutoff_fedmix_is_fedavg(lab):
    without_means = lab.train(small({"means.cutoff": 24}), "cut")
    assert model_hash(without_means.path) == model_hash(lab.train(small(VARIANTS[0])).path)


class Awkward(nn.Module):
    """Larger than a gRPC message, with tied weights and buffers of every kind."""

    def __init__(self, input_shape, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, classes), nn.BatchNorm1d(classes))
        self.tied = self.body[1]
        self.register_buffer("large", torch.randn(1_500_000))
        self.unused = nn.Parameter(torch.randn(1_500_000))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("coarse", torch.tensor(0.3).bfloat16())

    def forward(self, x):
        return self.body(x)


def test_large_and_awkward_models_need_no_setting(lab):
    experiment = small({"model.name": "custom", "aggregate.momentum": 0.9, "train.batch_size": 23})
    weights = lab.train(experiment, workers=3, model=Awkward).weights()
    initial = build_model(experiment, load_benchmark(experiment, None).schema, Awkward).state_dict()
    for name in ("large", "unused", "flags", "coarse"):
        torch.testing.assert_close(weights[name], initial[name], rtol=0, atol=0)
    assert weights["body.2.num_batches_tracked"].tolist() == 2  # momentum would make it 3
    assert torch.equal(weights["tied.weight"], weights["body.1.weight"])
    assert not torch.equal(weights["tied.weight"], initial["tied.weight"])


@pytest.mark.parametrize("records", [1, 9, 11])
def test_clients_of_any_size_train(lab, records):
    experiment = small({"partition": {"kind": "iid", "records_per_client": records}})
    assert [each.clients for each in lab.train(experiment).metrics] == [4, 4]


def test_metrics_say_what_happened_in_each_round(lab):
    metrics = list(lab.train(small({"rounds": 3, "evaluate_every": 2})).metrics)
    assert [(m.round, m.accuracy is None) for m in metrics] == [(1, True), (2, False), (3, False)]
    assert metrics[0].participants == choose_cohort(0, 1, [f"client-{n}" for n in range(5)], 4)
    assert metrics[0].workers == ["worker-1"]
