"""A sites run on CSV files, as separate processes, beside scikit-learn on the pooled files.

python benchmarks/tables.py --test test.csv --label Y --ignore ID mid.csv premium.csv retail.csv
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from pyarrow import csv
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

FEDMIX = [sys.executable, "-P", "-m", "fedmix"]
FIGURES = ("auc", "r2", "sensitivity", "specificity", "mean_risk", "true_rate")


def sites_run(args, folder):
    """The test file's figures. Each run's sites have new secrets, and so new splits."""
    settings = [
        *("data.source=sites", f"partition.clients={len(args.sites)}", f"data.task={args.task}"),
        *(f"data.label={args.label}", f"data.ignore={json.dumps(args.ignore)}", *args.set),
    ]

    def start(name, *words):
        environment = os.environ | {"XDG_STATE_HOME": str(folder / name)}
        with (folder / f"{name}.log").open("w") as log:
            return subprocess.Popen([*FEDMIX, *words], env=environment, stdout=log, stderr=log)

    started, run, invite = time.perf_counter(), folder / "run", folder / "keys" / "invite.json"
    options = ["--listen", "127.0.0.1:0", "--out", run, "--secrets", invite.parent]
    server = start("server", "server", *options, *(f"--set={each}" for each in settings))
    while not invite.exists() and server.poll() is None:
        time.sleep(0.05)
    client = ["client", "--invite", invite, "--min-records=0"]  # some sets are small
    sites = [start(path.stem, *client, "--data", path, "--name", path.stem) for path in args.sites]
    if any(process.wait() for process in [*sites, server]):
        server.terminate()
        sys.exit("\n".join(log.read_text()[-1000:] for log in folder.glob("*.log")))
    seconds = time.perf_counter() - started
    figures = json.loads(subprocess.check_output([*FEDMIX, "evaluate", run, args.test, "--json"]))
    return {key: figures[key] for key in FIGURES if figures.get(key) is not None} | {
        "seconds": seconds
    }


def read(paths, args):
    rows = [row for path in paths for row in csv.read_csv(path).to_pylist()]
    left_out = {args.label, *args.ignore}
    inputs = [
        {key: np.nan if cell is None else cell for key, cell in row.items() if key not in left_out}
        for row in rows
    ]
    return inputs, [row[args.label] for row in rows]


def pooled(args):
    """Boosting runs with its defaults and with shallow trees, and the better one counts."""
    is_regression = args.task == "regression"
    boosting = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    scorer = get_scorer("r2" if is_regression else "roc_auc")
    train, test = read(args.sites, args), read([args.test], args)

    def score(*steps):
        return scorer(make_pipeline(DictVectorizer(sparse=False), *steps).fit(*train), *test)

    linear = Ridge() if is_regression else LogisticRegression(max_iter=1000)
    shallow = {"max_depth": 3, "learning_rate": 0.05, "max_iter": 300, "early_stopping": True}
    return {
        "linear": score(SimpleImputer(), StandardScaler(), linear),
        "boosting": max(
            fmean(score(boosting(random_state=seed, **options)) for seed in range(3))
            for options in ({}, shallow)
        ),
    }


def show(name, figures):
    print(f"{name}:", ", ".join(f"{key} {value:.4f}" for key, value in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path, nargs="+")
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--label", default="label")
    parser.add_argument("--ignore", action="append", default=[])
    parser.add_argument("--task", default="classification")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--runs", type=int, default=3)
    args, runs = parser.parse_args(), []
    for number in range(args.runs):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(sites_run(args, Path(folder)))
        show(f"run {number + 1}", runs[-1])
    show("mean", {key: fmean(run[key] for run in runs) for key in runs[0]})
    show("pooled", pooled(args))


if __name__ == "__main__":
    main()
