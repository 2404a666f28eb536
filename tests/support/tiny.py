"""A trainer on a few records and a model small enough to check by hand."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.replay.engine import ReplayEngine
from fedmix_client.engines.replay.side_by_side import SideBySideEngine
from fedmix_client.engines.replica import Job
from fedmix_client.means.sharing import release_means
from fedmix_client.runner import TaskRunner
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.evaluation import evaluate
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.catalogue import make_method
from fedmix_common.models import build_model

CPU = torch.device("cpu")


def schema_of(shape, classes=2, kind="array", mean=0.0, std=1.0):
    names = tuple(map(str, range(classes)))
    return DataSchema(kind=kind, input_shape=shape, classes=names, mean=(mean,), std=(std,))


def subset_of(x, y):
    return Subset(Records(torch.as_tensor(x), torch.as_tensor(y)), torch.arange(len(y)))


def random_subset(count, shape, classes=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, *shape, generator=generator)
    return subset_of(x, torch.randint(classes, (count,), generator=generator))


class Trainer(TaskRunner):
    """A worker's engine and means, on records that a test hands it. `lanes` is as on a GPU."""

    def __init__(self, experiment, schema, make_model, lanes=None, at_once=1, method=None):
        def new_engine():
            return make_engine(experiment, schema, make_model, CPU)

        self.engine = new_engine()
        if lanes:
            replica = self.engine.replica
            self.engine = SideBySideEngine(replica, lambda: new_engine().replica, at_once, lanes)
        self._experiment, self._engine, self._subsets = experiment, self.engine, {}
        self._data = SimpleNamespace(schema=schema, means=self._release)
        self._file = method and SimpleNamespace(make=lambda options: method())
        self.load = self.engine.load

    @property
    def is_replaying(self):
        return isinstance(self.engine, ReplayEngine) and self.engine.lanes[0].is_replaying

    def job(self, client, number, subset, pool=None, others=None, **fields):
        experiment, self._subsets[client] = self._experiment, subset
        method, train = make_method(experiment, self._file), experiment.train
        pool, lr = (
            self._control_pool(client, number) or pool,
            train.lr_in(number, experiment.rounds),
        )
        return Job(client, number, subset, method, train, lr, pool, others or {}, **fields)

    def train_all(self, jobs, interrupted=lambda: False):
        """Each client's weights and loss."""
        results = {}

        def keep(job, trained):
            state = {name: own.clone() for name, own in trained.model.state_dict().items()}
            results[job.client] = state, trained.loss

        self.engine.train(jobs, keep, interrupted)
        return results

    def means(self, client, number, subset):
        self._subsets[client] = subset
        return self._means(client, number)

    def evaluate(self, subset):
        return evaluate(self.engine.model_with({}), self._data.schema, subset)

    def _release(self, client, number, encode):
        subset = self._subsets[client]
        return release_means(self._experiment, self._data.schema, client, number, subset, encode)


def trainer_of(settings, schema, make=None, **options):
    """The trainer, and a model of its own with the same initial weights."""
    experiment = from_keys({"recipe": "plain", "train.epochs": 1, "train.lr": 1.0, **settings})
    factory = make and (lambda shape, classes: make())
    make_model = partial(build_model, experiment, schema, factory)
    return Trainer(experiment, schema, make_model, **options), make_model()


def train(trainer, subset, pool=None, everyone=None, client="a", round_number=1):
    return trainer.train_all([trainer.job(client, round_number, subset, pool, everyone)])[client]


class Scalar(nn.Module):
    """One weight, which starts at 1. The logits are (w x^2, 0)."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return torch.cat([self.w * x * x, torch.zeros_like(x)], 1)
