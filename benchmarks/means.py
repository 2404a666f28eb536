"""What means are worth at sites, against FedAvg with the same additions.

    python benchmarks/means.py cifar10 --data ~/datasets
    python benchmarks/means.py files --test test.csv --set data.label=Y mid.csv premium.csv ...

These are real sites runs, under masks, with each site on a thread. All rows of a seed share the
sites' secret, and so hold out the same records. The noise and the order of batches are not seeded.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fedmix
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.experiment import parse_settings

ROWS = {
    "fedavg": {"method.name": "fedavg"},
    "default": {},
    "default-without-term": {"method.lam": 0.0},
    "rehearsal": {"means.rehearse": 0.1},
    "rehearsal-without-term": {"means.rehearse": 0.1, "method.lam": 0.0},
}
CIFAR10 = {
    **{"rounds": 40, "evaluate_every": 40, "stopping.holdout": 0.0},
    **{"model.name": "lenet-small", "train.epochs": 1, "train.lr": 0.02},
}


def write_cifar10(args, seed, folder):
    """Five sites of two classes each. Under --validate, the test file is of training images."""
    settings = {"data.validation": 0.1} if args.validate else {}
    benchmark = load_benchmark(fedmix.load_experiment("cifar10-small", settings), args.data)
    records = next(iter(benchmark.clients.values())).records
    rows = np.concatenate([subset.rows for subset in benchmark.clients.values()])
    labels, rng = records.y.numpy(), np.random.default_rng(seed)

    def write(name, part):
        np.savez(folder / name, x=part.x.permute(0, 2, 3, 1), y=part.y)
        return folder / name

    sites = []
    for number, pair in enumerate(rng.permutation(10).reshape(5, 2)):
        own = [rng.permutation(rows[labels[rows] == label])[: args.records] for label in pair]
        sites.append(write(f"site-{number}.npz", records.take(np.concatenate(own))))
    return sites, write("test.npz", benchmark.test.take(slice(None)))


def federate(sites, test, settings, folder):
    """The test file's AUC if it has two classes, or else its accuracy or R squared."""
    fixed = {"data.source": "sites", "partition.clients": len(sites), "sites.compare": False}
    experiment = fedmix.load_experiment(fedmix.Experiment(), fixed | settings)
    invite, policy = (
        folder / "keys" / "invite.json",
        fedmix.SitePolicy(allow_rehearsal=True, min_records=0),
    )
    with ThreadPoolExecutor(len(sites) + 1) as threads:
        places = {"out": folder / "run", "secrets": invite.parent, "listen": "127.0.0.1:0"}
        run = threads.submit(fedmix.serve, experiment, **places)
        while not invite.exists() and not run.done():
            time.sleep(0.1)
        for path in sites:
            threads.submit(fedmix.join, invite, data=path, name=path.stem, policy=policy, threads=1)
        run.result()
    score = fedmix.evaluate(folder / "run", test)
    if experiment.data.task == "regression":
        return score.r2
    return score.auc if len(score.task.names) == 2 else score.accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    cifar10, files = commands.add_parser("cifar10"), commands.add_parser("files")
    cifar10.add_argument("--data", type=Path)
    cifar10.add_argument("--records", type=int, default=625, help="of a class; a fifth is held out")
    cifar10.add_argument("--validate", action="store_true", help="score on training images")
    files.add_argument("sites", type=Path, nargs="+")
    files.add_argument("--test", type=Path, required=True)
    for command in (cifar10, files):
        command.add_argument("--rows", default="fedavg,default", help=", ".join(ROWS))
        command.add_argument("--seeds", default="0,1,2")
        command.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    logging.disable(logging.INFO)
    figures = {row: [] for row in args.rows.split(",")}
    for seed in map(int, args.seeds.split(",")):
        with tempfile.TemporaryDirectory() as name:
            folder, settings = Path(name), {"seed": seed} | parse_settings(args.set)
            os.environ["XDG_STATE_HOME"] = name
            if args.command == "cifar10":
                (sites, test), settings = write_cifar10(args, seed, folder), CIFAR10 | settings
            else:
                sites, test = args.sites, args.test
            for row, found in figures.items():
                started = time.process_time()
                found.append(federate(sites, test, settings | ROWS[row], folder / row))
                seconds = time.process_time() - started
                print(f"seed {seed}, {row}: {found[-1]:.4f} ({seconds:.0f} s of CPU)", flush=True)
    for row, found in figures.items():
        spread = f" ± {statistics.stdev(found):.4f}" if len(found) > 1 else ""
        print(f"{row}: {statistics.mean(found):.4f}{spread}")


if __name__ == "__main__":
    main()
