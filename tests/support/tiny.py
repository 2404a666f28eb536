"""A trainer on a few records and a model small enough to check by hand."""

from functools import partial

import torch
from fedmix_client.engines.trainer import Trainer
from torch import nn

from fedmix_client.engines.replica import Job
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment.loading import from_keys
from fedmix_common.models import build_model


def schema_of(shape, classes=2, kind="array", mean=0.0, std=1.0):
    names = tuple(map(str, range(classes)))
    return DataSchema(kind=kind, input_shape=shape, classes=names, mean=(mean,), std=(std,))


def subset_of(x, y):
    return Subset(Records(torch.as_tensor(x), torch.as_tensor(y)), torch.arange(len(y)))


def random_subset(count, shape, classes=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, *shape, generator=generator)
    return subset_of(x, torch.randint(classes, (count,), generator=generator))


def trainer_of(settings, schema, make=None, **options):
    """The trainer, and a model of its own with the same initial weights."""
    experiment = from_keys({"recipe": "plain", "train.epochs": 1, "train.lr": 1.0, **settings})
    factory = make and (lambda shape, classes: make())
    make_model = partial(build_model, experiment, schema, factory)
    return Trainer(experiment, schema, make_model, torch.device("cpu"), **options), make_model()


def train(trainer, share, pool=None, everyone=None, client="a", round_number=1):
    trained = trainer.train(Job(client, round_number, share, pool, everyone))
    return {name: own.clone() for name, own in trained.state.items()}, trained.loss


class Scalar(nn.Module):
    """One weight, which starts at 1. The logits are (w x^2, 0)."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return torch.cat([self.w * x * x, torch.zeros_like(x)], 1)
