"""Each fast engine gives the eager engine's bits, whatever the method."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedmix
from fedmix_client.engines.eager import EagerEngine
from fedmix_common.data.records import Means, Subset
from support.networks import around
from support.tiny import random_subset, schema_of, trainer_of

IMAGES = schema_of((2, 6, 6), 3, "image")
POOL = Means(torch.linspace(-1, 1, 288).view(4, 2, 6, 6), torch.eye(3)[[0, 1, 2, 0]])
RECORDS = random_subset(60, (2, 6, 6), 3).records
ROWS = torch.arange(60).split([22, 25, 3, 10])
CLIENTS = {name: Subset(RECORDS, rows) for name, rows in zip("abcd", ROWS, strict=True)}
SETTINGS = {"train.lr": 0.05, "train.lr_decay": 0.5, "train.batch_size": 5}
CUSTOM = {"method.name": "mine.py:Mine"}


def network():
    return around(nn.BatchNorm2d(4), nn.Dropout(0.3))


def history(settings, **options):
    """Two rounds of unequal clients, each with a state and a drift of its own."""
    trainer, model = trainer_of(SETTINGS | settings, IMAGES, network, **options)
    results = []
    for number in (1, 2):
        pool = trainer.means("a", number, CLIENTS["a"]) if "method.layer" in settings else POOL
        jobs = []
        for name, subset in CLIENTS.items():
            scale = torch.tensor(len(subset) / 100)
            drift = {f"drift/{key}": scale * own.detach() for key, own in model.named_parameters()}
            kept = {"state": {"scale": scale}, "message": drift}
            jobs.append(trainer.job(name, number, subset, pool, CLIENTS, **kept))
        results.append(trainer.train_all(jobs))
        trainer.load(results[-1]["a"][0])
    return results, trainer


def assert_all_agree(settings, replayed, lanes, method=None):
    wanted, eager = history(settings | {"train.engine": "eager"}, method=method)
    assert type(eager.engine) is EagerEngine
    for options in ({}, {"lanes": 3, "at_once": 3}):
        found, trainer = history(settings, method=method, **options)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert trainer.is_replaying == replayed
    assert len(trainer.engine.lanes) == lanes


@pytest.mark.parametrize(
    ("settings", "lanes"),
    [
        *(({"method.name": name}, 3) for name in ("fedavg", "fedprox", "localmix", "globalmix")),
        ({"method.name": "naivemix", "train.logit_adjust": True}, 3),
        ({"method.name": "alone"}, 3),
        ({"means.rehearse": 0.1, "train.momentum": 0.5}, 3),
        ({"method.expand": "loss", "train.augment": True}, 3),
        ({"train.optimiser": "adamw", "train.weight_decay": 0.1, "train.steps": 7}, 3),
        ({"method.layer": "0"}, 1),
        ({"aggregate.scaffold": True}, 1),
    ],
    ids=str,
)
def test_built_in_methods(settings, lanes):
    assert_all_agree(settings, True, lanes)


class Unmarked(fedmix.Method):
    def loss(self, model, x, y, client):
        return F.cross_entropy(model(x), y)


def scaled_by(factor):
    class Scaled(fedmix.Method):
        def __init__(self):
            self.calls = 0

        @fedmix.replayable
        def loss(self, model, x, y, client):
            return factor(self, client) * F.cross_entropy(model(x), y)

    return Scaled


def count_calls(method, client):
    method.calls += 1
    return 1 + (method.calls > 3)


class Counting(scaled_by(lambda method, client: method.seen.add_(0.1).clone())):
    def __init__(self):
        self.seen = torch.zeros(())


class ByClient(scaled_by(lambda method, client: method.tau)):
    def prepare_blocks(self, model, blocks, client):
        self.tau = client.records / 10
        return blocks


class ByStep(scaled_by(lambda method, client: method.tau)):
    def train(self, model, batches, client):
        for number, (x, y) in enumerate(batches):
            self.tau = 1 / (1 + number)
            client.step(self.loss, x, y)


class Alternating(fedmix.Method):
    def train(self, model, batches, client):
        for number, (x, y) in enumerate(batches):
            model[0].requires_grad_(number % 2 == 0)
            client.step(self.loss, x, y)


REPLAYED = {
    "a constant": scaled_by(lambda _, client: 0.5),
    "class counts": scaled_by(lambda _, client: client.class_counts[0] / 10),
    "a loss with axes": scaled_by(lambda _, client: client.class_counts[:1, None] / 10),
    "attributes by client": ByClient,
}
NOT_REPLAYED = {
    "unmarked": Unmarked,
    "name": scaled_by(lambda _, client: 1 + (client.name == "b")),
    "lr": scaled_by(lambda _, client: 10 * client.lr),
    "lr, with a default": scaled_by(lambda _, client: getattr(client, "lr", 1)),
    "state": scaled_by(lambda _, client: client.state["scale"]),
    "counts as numbers": scaled_by(lambda _, client: client.class_counts.tolist()[0] / 10),
    "cache": scaled_by(lambda _, client: client.cache.setdefault(0, client.class_counts[0] / 10)),
    "counts its calls": scaled_by(count_calls),
    "counts in a tensor": Counting,
    "attributes by step": ByStep,
    "freezes in turns": Alternating,
}


@pytest.mark.parametrize("name", REPLAYED)
def test_a_marked_loss_is_replayed(name):
    assert_all_agree(CUSTOM, True, 3, REPLAYED[name])


@pytest.mark.parametrize("name", NOT_REPLAYED)
def test_a_method_that_a_recording_would_get_wrong_is_always_run(name):
    assert_all_agree(CUSTOM, False, 1, NOT_REPLAYED[name])
