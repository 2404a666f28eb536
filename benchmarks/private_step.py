"""One DP-SGD step on 256 records, by our engine and by Opacus's two modes, on one thread.

    python benchmarks/private_step.py

Both gather the batch, clip, add noise and descend. Ours is a worker's job of five steps, so it also
resets the model once, and its noise comes from a cipher in float64. Opacus uses torch's generator
in float32, and whichever memory layout is faster for it.
"""

import argparse
import time
import warnings
from collections import defaultdict
from functools import partial
from statistics import median

import torch
from opacus import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.replica import Job
from fedmix_common.allocator import keep_freed_memory
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.base import Method
from fedmix_common.models.builtin import cnn, cnn_small

BATCH, STEPS, LR, CLIP, NOISE = 256, 5, 0.01, 1.0, 1.0
MODELS = {
    "cnn-small": (cnn_small, (1, 28, 28), 10),
    "cnn": (cnn, (1, 28, 28), 10),
    "linear, 768 by 77": (lambda shape, classes: nn.Linear(*shape, classes), (768,), 77),
    "linear, 2048 by 10": (lambda shape, classes: nn.Linear(*shape, classes), (2048,), 10),
}


def ours(model, x, y):
    keys = {"privacy.epsilon": 1.0, "privacy.clip": CLIP, "train.batch_size": BATCH}
    keys["train.steps"] = STEPS
    experiment, classes = from_keys(keys), tuple(map(str, range(model(x[:1]).shape[1])))
    schema = DataSchema(kind="array", input_shape=x.shape[1:], classes=classes, mean=[0], std=[1])
    engine = make_engine(experiment, schema, lambda: model, torch.device("cpu"))
    subset = Subset(Records(x, y), torch.arange(BATCH))
    job = Job("a", 1, subset, Method(), experiment.train, LR, noise=NOISE)
    return partial(engine.train, [job], lambda job, trained: None, lambda: False)


def by_torch(mode, model, x, y):
    optimiser, loss_of = torch.optim.SGD(model.parameters(), LR), nn.CrossEntropyLoss()
    options = {"noise_multiplier": NOISE, "max_grad_norm": CLIP, "expected_batch_size": BATCH}
    if mode == "hooks":
        model, optimiser = GradSampleModule(model), DPOptimizer(optimiser, **options)
    elif mode == "ghost":
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP)
        optimiser = DPOptimizerFastGradientClipping(optimiser, **options)
        loss_of = DPLossFastGradientClipping(model, optimiser, loss_of)

    def steps():
        for _ in range(STEPS):
            batch = torch.arange(BATCH)
            optimiser.zero_grad()
            loss_of(model(x.index_select(0, batch)), y[batch]).backward()
            optimiser.step()

    return steps


def seconds_of(step):
    started, count = time.thread_time(), 0
    while (spent := time.thread_time() - started) < 0.1:
        step()
        count += STEPS
    return spent / count


def compare(name, turns):
    make, shape, classes = MODELS[name]
    x, y = torch.randn(BATCH, *shape), torch.randint(classes, (BATCH,))
    layouts = [torch.contiguous_format, torch.channels_last][: 2 if x.dim() == 4 else 1]
    steps = [("fedmix", ours(make(shape, classes), x, y))]
    for mode in ("no privacy", "hooks", "ghost"):
        for layout in layouts:
            steps.append(
                (mode, by_torch(mode, make(shape, classes).to(memory_format=layout), x, y))
            )
    for _, step in steps:
        step()
    times = zip(*([seconds_of(step) for _, step in steps] for _ in range(turns)), strict=True)
    best = defaultdict(lambda: float("inf"))
    for (mode, _), own in zip(steps, times, strict=True):
        best[mode] = min(best[mode], 1000 * median(own))
    ratio = min(best["hooks"], best["ghost"]) / best["fedmix"]
    print(f"{name}:", *(f"{mode} {ms:.2f} ms," for mode, ms in best.items()), f"{ratio:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    keep_freed_memory()  # as in a worker, and here for Opacus too
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Opacus's hooks warn of inputs that need no gradient
    for name in args.models:
        compare(name, args.turns)


if __name__ == "__main__":
    main()
