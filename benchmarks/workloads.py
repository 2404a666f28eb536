"""Models with random records, and the loops that train them, for `step.py` and `gpu.py`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.device_cache import DeviceCache, room_on
from fedmix_client.engines.engine import Deliver, Engine
from fedmix_client.engines.replica import Job
from fedmix_common.data.records import Means, Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.catalogue import make_method
from fedmix_common.models import ModelFactory, build_model
from textbook import textbook_loss, usual_order

BATCH, LAM = 10, 0.05

Turn = Callable[[int], object]  # takes this many steps
Loss = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor, float], Tensor]


class OwnCnn(nn.Module):
    """In the functional style of many tutorials."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 10, 5), nn.Conv2d(10, 20, 5)
        self.hidden, self.head = nn.Linear(320, 50), nn.Linear(50, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.max_pool2d(functional.relu(self.second(x)), 2)
        x = functional.relu(self.hidden(x.view(x.size(0), -1)))
        return functional.log_softmax(self.head(functional.dropout(x, 0.2, self.training)), dim=1)


def own_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Its activations are smooth, so it misses the path for piecewise-linear networks."""
    hidden = nn.Linear(prod(shape), 128), nn.GELU(), nn.Linear(128, 64), nn.Tanh()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, classes))


class OwnAttention(nn.Module):
    """Reads an image's rows as tokens."""

    def __init__(self, shape: tuple[int, ...], classes: int, mask: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("mask", mask)
        self.embed, self.head = nn.Linear(shape[-1], 64), nn.Linear(64, classes)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(self.embed(x.flatten(1, 2)), self.mask).mean(1))
        return logits


def own_masked_attention(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The mask sends it down the general path."""
    return OwnAttention(shape, classes, nn.Transformer.generate_square_subsequent_mask(shape[1]))


@dataclass(frozen=True)
class Case:
    model: str | ModelFactory
    shape: tuple[int, ...]  # one number is a window of text
    classes: int
    steps: int  # in one timed turn


CASES = {
    "vgg": Case("vgg", (3, 32, 32), 10, 4),
    "lenet5": Case("lenet5", (1, 28, 28), 62, 100),
    "resnet18": Case("torchvision:resnet18", (3, 32, 32), 10, 4),
    "own-cnn": Case(OwnCnn, (1, 28, 28), 10, 50),
    "own-mlp": Case(own_mlp, (1, 28, 28), 10, 100),
    "own-attention": Case(OwnAttention, (1, 28, 28), 10, 20),
    "own-general": Case(own_masked_attention, (1, 28, 28), 10, 20),
    "lstm": Case("lstm", (80,), 80, 2),
}


class Workload:
    def __init__(self, case: Case, device: torch.device, records: int | None = None) -> None:
        self.case, self.device = case, device
        self.is_text = len(case.shape) == 1
        self.schema = DataSchema(
            kind="text" if self.is_text else "image",
            input_shape=case.shape,
            classes=tuple(map(str, range(case.classes))),
            mean=() if self.is_text else (128,),
            std=() if self.is_text else (74,),
        )
        count = records or case.steps * BATCH
        x = torch.randint(case.classes if self.is_text else 256, (count, *case.shape))
        self.records = Records(x.byte(), torch.randint(case.classes, (count,)))
        self._subsets: dict[int, Subset] = {}
        self._cache = DeviceCache(device, room_on(device))
        if self.is_text:
            mean_x = torch.randn(BATCH, *case.shape, case.classes).softmax(2)
        else:
            mean_x = 0.3 * torch.randn(BATCH, *case.shape)
        self.pool = Means(mean_x, torch.randn(BATCH, case.classes).softmax(1))

    def experiment(self, settings: dict[str, Any]) -> Experiment:
        name = self.case.model if isinstance(self.case.model, str) else "custom"
        return from_keys({"recipe": "plain", "model.name": name, "train.epochs": 1, **settings})

    def model(self) -> nn.Module:
        factory = None if isinstance(self.case.model, str) else self.case.model
        return build_model(self.experiment({}), self.schema, factory)

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """Inputs, labels and means, on the CPU. BatchNorm needs a mean for each record."""
        means = BATCH if any(isinstance(each, nn.BatchNorm2d) for each in model.modules()) else 1
        x = self.schema.standardise(self.records.x)
        return [x, self.records.y, self.pool.x[:means], self.pool.y[:means]]

    def engine(self, settings: dict[str, Any]) -> Engine:
        return make_engine(self.experiment(settings), self.schema, self.model, self.device)

    def job(self, engine: Engine, records: int, round_number: int = 1, client: str = "a") -> Job:
        if records not in self._subsets:  # a GPU keeps the records of a subset that it has seen
            self._subsets[records] = Subset(self.records, torch.arange(records))
        subset, experiment = self._subsets[records], engine.replica.experiment
        kept, others = self._cache.subset(client, subset), {"a": subset, "b": subset}
        return job_of(experiment, client, round_number, kept, self.pool, others)


def job_of(
    experiment: Experiment,
    client: str,
    number: int,
    subset: Subset,
    pool: Means,
    others: dict[str, Subset],
) -> Job:
    lr = experiment.train.lr_in(number, experiment.rounds)
    return Job(client, number, subset, make_method(experiment), experiment.train, lr, pool, others)


def train(engine: Engine, jobs: list[Job], deliver: Deliver = lambda *_: None) -> None:
    engine.train(jobs, deliver, lambda: False)


def engine_turn(work: Workload, engine: Engine) -> Turn:
    return lambda steps: train(engine, [work.job(engine, steps * BATCH)])


def own_loop_turn(work: Workload, loss_of: Loss) -> Turn:
    """A loop as users write it, on the model as they write it."""
    model = usual_order(work.model()).to(work.device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    x, y, mean_x, mean_y = (each.to(work.device) for each in work.tensors(model))

    def turn(steps: int) -> None:
        for start in range(0, steps * BATCH, BATCH):
            batch = slice(start, start + BATCH)
            loss_of(model, x[batch], y[batch], mean_x, mean_y, LAM).backward()
            optimiser.step()
            optimiser.zero_grad()

    return turn


def textbook_turn(work: Workload) -> Turn:
    def of_text(model: Any, x: Tensor, y: Tensor, mean_x: Tensor, *rest: Any) -> Tensor:
        embedding = model.embedding
        return textbook_loss(model[1:], embedding(x), y, mean_x @ embedding.weight, *rest)

    loop = own_loop_turn(work, of_text if work.is_text else textbook_loss)

    def turn(steps: int) -> None:
        with _twice_differentiable(work):
            loop(steps)

    return turn


@contextmanager
def _twice_differentiable(work: Workload) -> Iterator[None]:
    torch.backends.cudnn.enabled = not work.is_text
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = True
