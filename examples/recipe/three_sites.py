"""The default recipe against plain FedAvg, on three real sites with tables, for 20 rounds.

The table is scikit-learn's breast cancer set, dealt so that sites differ in size and in labels.
Usage: python examples/recipe/three_sites.py
"""

import csv
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

import fedmix

CONTESTANTS = {"default": {}, "plain-fedavg": {"recipe": "plain", "method.name": "fedavg"}}
PARTS = ("north", "south", "west", "test")
SHARES = {"malignant": [0.1, 0.5, 0.1, 0.3], "benign": [0.55, 0.05, 0.1, 0.3]}
POLICY = fedmix.SitePolicy(min_records=0)  # too few records to hide, but they are public


def write_tables(folder: Path, seed: int) -> None:
    data, rng = load_breast_cancer(), np.random.default_rng(seed)
    rows = {part: [[*data.feature_names, "diagnosis"]] for part in PARTS}
    for values, label in zip(data.data, data.target_names[data.target], strict=True):
        rows[rng.choice(PARTS, p=SHARES[label])].append([*values, label])
    for part in PARTS:
        with (folder / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows[part])


def accuracy(folder: Path, seed: int, name: str) -> float:
    data = {"source": "sites", "label": "diagnosis", "path": str(folder / "test.csv")}
    settings = {"seed": seed, "rounds": 20, "partition.clients": 3, "data": data}
    experiment = fedmix.load_experiment(fedmix.Experiment(), settings | CONTESTANTS[name])
    keys = folder / f"{name}-keys"
    with ThreadPoolExecutor(4) as threads:
        places = {"out": folder / name, "secrets": keys, "listen": "127.0.0.1:0"}
        run = threads.submit(fedmix.serve, experiment, **places)
        while not (keys / "invite.json").exists() and not run.done():
            time.sleep(0.1)
        for site in PARTS[:3]:
            own = {"data": folder / f"{site}.csv", "name": site, "policy": POLICY}
            threads.submit(fedmix.join, keys / "invite.json", **own)
        return 100 * run.result().accuracy


if __name__ == "__main__":
    scores = {name: [] for name in CONTESTANTS}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = folder  # each deal has new sites, with new ledgers
            write_tables(Path(folder), seed)
            for name in CONTESTANTS:
                scores[name].append(accuracy(Path(folder), seed, name))
    for name, each in scores.items():
        print(f"{name}: {statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}")
