"""Time and peak memory of one training step, for each method and for textbook FedMix.

    python benchmarks/step.py [--models vgg lenet5 resnet18] [--device cuda] [--json FILE]

The textbook is the paper's formula by double backward, in plain fp32 PyTorch. The methods run
through the workers' trainer, so their times include preparing batches and resetting the weights.
Contestants take turns, and each one's median is shown. Memory is the most that tensors hold
during a step, on top of the model's weights.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmix_client.training.losses import fedmix_loss
from fedmix_client.training.trainer import Trainer
from fedmix_common.data.records import Means, Records, Share
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.loading import from_keys
from fedmix_common.models import build_model

BATCH, LAM = 10, 0.05
# Model name, input shape, classes, and steps in one timed turn.
MODELS = {
    "vgg": ("vgg", (3, 32, 32), 10, 4),
    "lenet5": ("lenet5", (1, 28, 28), 62, 50),
    "resnet18": ("torchvision:resnet18", (3, 32, 32), 10, 4),
}
METHODS: dict[str, dict[str, str]] = {
    **{
        name: {"method.name": name}
        for name in ("fedavg", "fedprox", "localmix", "naivemix", "globalmix")
    },
    "fedmix": {"method.expand": "logits"},
    "fedmix, loss": {"method.expand": "loss"},
    "fedmix, bf16": {"train.precision": "bf16"},
}

Turn = Callable[[int], None]  # takes this many steps
Loss = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Workload:
    model: str
    schema: DataSchema
    records: Records
    pool: Means
    device: torch.device

    def experiment(self, settings: dict[str, str]) -> Experiment:
        return from_keys({"model.name": self.model, "train.epochs": 1, **settings})


def make_workload(name: str, device: torch.device) -> Workload:
    model, shape, classes, steps = MODELS[name]
    names = tuple(map(str, range(classes)))
    schema = DataSchema(kind="image", input_shape=shape, classes=names, mean=(128,), std=(74,))
    x = torch.randint(256, (steps * BATCH, *shape), dtype=torch.uint8)
    pool = Means(0.3 * torch.randn(BATCH, *shape), torch.randn(BATCH, classes).softmax(1))
    return Workload(model, schema, Records(x, torch.randint(classes, (len(x),))), pool, device)


def trainer_turn(work: Workload, settings: dict[str, str]) -> Turn:
    experiment = work.experiment(settings)
    trainer = Trainer(experiment, work.schema, build_model(experiment, work.schema), work.device)

    def turn(steps: int) -> None:
        share = Share(work.records, torch.arange(steps * BATCH))
        trainer.train("a", 1, share, work.pool, {"a": share, "b": share}, lambda: False)

    return turn


def textbook_loss(
    model: nn.Module, x: Tensor, y: Tensor, mean_x: Tensor, mean_y: Tensor, lam: float
) -> Tensor:
    scaled = ((1 - lam) * x).requires_grad_()
    logits = model(scaled)
    local = (1 - lam) * functional.cross_entropy(logits, y)
    foreign = lam * functional.cross_entropy(logits, mean_y.expand_as(logits))
    (gradient,) = torch.autograd.grad(local, scaled, create_graph=True)
    return local + foreign + lam * (gradient * mean_x).sum()


def own_loop_turn(work: Workload, loss_of: Loss) -> Turn:
    """A loop as users write it, on the model as they write it: ReLU first, then pooling."""
    model = build_model(work.experiment({}), work.schema).to(work.device)
    if isinstance(model, nn.Sequential):
        for index in [i for i, layer in enumerate(model) if isinstance(layer, nn.MaxPool2d)]:
            model[index], model[index + 1] = model[index + 1], model[index]
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    means = BATCH if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) else 1
    x, y = work.schema.standardise(work.records.x).to(work.device), work.records.y.to(work.device)
    mean_x, mean_y = work.pool.x[:means].to(work.device), work.pool.y[:means].to(work.device)

    def turn(steps: int) -> None:
        for start in range(0, steps * BATCH, BATCH):
            batch = slice(start, start + BATCH)
            loss_of(model, x[batch], y[batch], mean_x, mean_y, LAM).backward()
            optimiser.step()
            optimiser.zero_grad()

    return turn


def peak_bytes(turn: Turn, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        turn(1)
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        turn(1)
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in changes)))


def measure(
    name: str, device: torch.device, turns: int, clock: Callable[[], float]
) -> dict[str, dict[str, float]]:
    work, steps = make_workload(name, device), MODELS[name][3]
    contestants = {"textbook": own_loop_turn(work, textbook_loss)}
    contestants |= {method: trainer_turn(work, keys) for method, keys in METHODS.items()}
    contestants["fedmix_loss"] = own_loop_turn(work, fedmix_loss)
    for turn in contestants.values():
        turn(2)  # warm up
    seconds: dict[str, list[float]] = {method: [] for method in contestants}
    for _ in range(turns):
        for method, turn in contestants.items():
            start = clock()
            turn(steps)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds[method].append((clock() - start) / steps)
    medians = {method: statistics.median(each) for method, each in seconds.items()}
    return {
        method: {
            "ms": 1000 * medians[method],
            "speed_up": medians["textbook"] / medians[method],
            "peak_mb": peak_bytes(turn, device) / 1e6,
        }
        for method, turn in contestants.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    print(f"torch {torch.__version__}, {options.device}, one thread, batch {BATCH}\n")
    print("| Model | Step | ms | Speed against the textbook | Peak MB |\n|---|---|--:|--:|--:|")
    results = {}
    for name in options.models:
        results[name] = measure(name, options.device, options.turns, clock)
        for method, row in results[name].items():
            figures = f"{row['ms']:.2f} | {row['speed_up']:.2f}x | {row['peak_mb']:.1f}"
            print(f"| {name} | {method} | {figures} |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
