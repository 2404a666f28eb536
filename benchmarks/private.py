"""Sites that each add their own noise, beside no budget and beside Opacus on the pooled data.

    python benchmarks/private.py trashnet/train --test trashnet/test --work /tmp/trash --baselines
    python benchmarks/private.py fashion-mnist --fashion --work /tmp/fashion --epsilons 3
    python benchmarks/private.py mid.csv premium.csv retail.csv --test test.csv --work /tmp/banks \\
        --set data.label=Y --set 'data.ignore=["ID"]'

One path is dealt to five sites with no class in common. The sites are threads of this process, over
gRPC and masked sums. Each run has new secrets, ledgers and noise. An epsilon of 0 is no budget.
"""

import argparse
import math
import os
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from opacus import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch.nn.functional import normalize, one_hot
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fedmix
from fedmix_common.accountant import noise_for
from fedmix_common.allocator import keep_freed_memory
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.experiment import parse_settings
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.experiment.data import Data
from fedmix_common.experiment.loading import from_keys
from fedmix_common.models import build_model
from fedmix_common.pretrained.features import Hardware
from fedmix_server.storage.run_folder import RunFolder
from pretrained import SITES, accuracy, deal_classes

FIGURES = ("accuracy", "auc", "r2", "mean_risk", "true_rate")


def deal_fashion(path, work):
    """Returns the sites' files and the test file."""
    keys = {"data.source": "fashion-mnist", "partition.clients": SITES}
    benchmark = load_benchmark(from_keys(keys), path)
    for name, subset in {**benchmark.clients, "test": benchmark.test}.items():
        records = subset.records.take(subset.rows)
        np.savez(work / f"{name}.npz", x=records.x.numpy(), y=records.y.numpy())
    return [work / f"{name}.npz" for name in benchmark.clients], work / "test.npz"


def sites_run(sites, settings, folder):
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    keys = {"data.source": "sites", "partition.clients": len(sites)} | settings
    out, invite = folder / "run", folder / "keys" / "invite.json"
    with ThreadPoolExecutor(len(sites) + 1) as threads:
        options = {"out": out, "secrets": invite.parent, "listen": "127.0.0.1:0"}
        server = threads.submit(fedmix.serve, from_keys(keys), **options)
        while not (invite.exists() or server.done()):
            time.sleep(0.05)
        joined = [
            threads.submit(fedmix.join, invite, data=path, name=path.stem, threads=1, wait=60)
            for path in sites
        ]
        for each in [*joined, server]:
            each.result()
    return RunFolder(out)


def figures_of(run, test):
    if run.schema().backbone:  # from the cached features
        return {"accuracy": accuracy(run, test), "classes": len(run.schema().classes)}
    figures = fedmix.evaluate(run.path, test).figures()
    return {key: figures[key] for key in FIGURES if figures.get(key) is not None}


def read_all(paths):
    return [read_dataset(path, Request.of(Data())) for path in paths]


def classes_in(paths):
    return sorted({name for each in read_all(paths) for name in each.known_labels.names})


def features(paths, schema):
    datasets = read_all(paths)
    x = np.concatenate([encode(each.inputs, schema, Hardware()) for each in datasets])
    y = np.concatenate([each.known_labels.targets(schema) for each in datasets])
    return torch.from_numpy(x), torch.from_numpy(y)


def pooled_by_opacus(schema, train, test, epsilon):
    """The same head, with the settings that one client would get. Every record is in every step,
    and training has the whole budget."""
    (x, y), (test_x, test_y) = train, test
    schema = schema.model_copy(update={"records": len(x)})
    keys = {"data.source": "sites", "partition.clients": 1, "privacy.epsilon": epsilon}
    experiment = from_keys(keys)
    experiment = with_choices(experiment, choices_for(experiment, schema))
    head, clip = build_model(experiment, schema), experiment.privacy.clip
    average = AveragedModel(head, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    model = GradSampleModuleFastGradientClipping(head, max_grad_norm=clip)
    optimiser = DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters(), experiment.train.lr, 0.9, nesterov=True),
        noise_multiplier=noise_for(epsilon, experiment.privacy.delta, 1.0, experiment.rounds),
        max_grad_norm=clip,
        expected_batch_size=len(x),
    )
    loss_of = DPLossFastGradientClipping(model, optimiser, torch.nn.CrossEntropyLoss())
    for _ in range(experiment.rounds):
        optimiser.zero_grad()
        loss_of(model(x), y).backward()
        optimiser.step()
        average.update_parameters(head)
    return {"accuracy": float((average(test_x).argmax(1) == test_y).float().mean())}


def discriminant(train, test, epsilon, sites):
    """A linear discriminant from one release of class counts, class sums and second moments, with
    each site's noise simulated. It has the whole budget, and its ridge is the best on the test set.
    """
    (x, y), (test_x, test_y) = train, test
    kept = torch.rand(len(x)) < 0.8  # sites hold out the rest
    x, test_x = normalize(x[kept].double()), normalize(test_x.double())
    labels = one_hot(y[kept]).double()

    def noisy(values, share):
        deviation = noise_for(epsilon, 1e-5, 1.0, 1) * math.sqrt(sites / share)
        return values + deviation * torch.randn_like(values), deviation

    counts, sums = noisy(labels.sum(0), 0.05)[0].clamp_min(1), noisy(x.T @ labels, 0.65)[0]
    moments, deviation = noisy(x.T @ x, 0.3)
    values, axes = torch.linalg.eigh((moments + moments.T) / 2)
    centres, scores = sums / counts, []
    for ridge in (0.1, 0.3, 1, 3, 10):
        spread = values.clamp_min(0) + ridge * deviation * math.sqrt(len(values))
        weights = axes @ (axes.T @ centres / spread[:, None])
        logits = test_x @ weights - (centres * weights).sum(0) / 2
        scores.append(float((logits.argmax(1) == test_y).float().mean()))
    return {"accuracy": max(scores)}


def show(name, runs):
    for key in runs[0]:
        values = [float(run[key]) for run in runs]
        spread = np.std(values, ddof=1) if len(values) > 1 else math.nan
        each = ", ".join(f"{value:.4f}" for value in values)
        print(f"{name}: {key} {np.mean(values):.4f} ± {spread:.4f} ({each})", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sites", type=Path, nargs="+")
    parser.add_argument("--test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--fashion", action="store_true", help="the path holds Fashion-MNIST")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1.0, 3.0, 8.0, 0.0])
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--declare-classes", action="store_true", help="list them in data.classes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--baselines", action="store_true", help="for a head on a pretrained model")
    args = parser.parse_args()
    keep_freed_memory()
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(args.work / "cache")
    sites, test = args.sites, args.test
    if args.fashion:
        sites, test = deal_fashion(sites[0], args.work)
    elif len(sites) == 1:
        sites = deal_classes(sites[0], args.work)
    for epsilon in args.epsilons:
        settings = parse_settings(args.set) | ({"privacy.epsilon": epsilon} if epsilon else {})
        if args.declare_classes:
            settings["data.classes"] = classes_in(sites)
        runs = []
        for seed in args.seeds:
            folder = Path(tempfile.mkdtemp(prefix="private-", dir=args.work))
            run = sites_run(sites, settings | {"seed": seed}, folder)
            runs.append(figures_of(run, test))
        show(f"epsilon {epsilon:g}" if epsilon else "no budget", runs)
        if args.baselines and epsilon:
            schema = run.schema().model_copy(update={"classes": tuple(classes_in(sites))})
            data = features(sites, schema), features([test], schema)
            show("  Opacus", [pooled_by_opacus(schema, *data, epsilon) for _ in runs])
            show("  discriminant", [discriminant(*data, epsilon, len(sites)) for _ in runs])


if __name__ == "__main__":
    main()
