"""Five sites with no class in common on a pretrained model, beside the same model on pooled data.

    python benchmarks/pretrained.py trashnet/train trashnet/test --work /tmp/trashnet
    python benchmarks/pretrained.py banking77/train.csv banking77/test.csv --work /tmp/banking77

The sites are separate processes. Their features are cached in --work, so only the first run there
computes them.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV

import fedmix
from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.models import build_model
from fedmix_common.pretrained.features import Hardware
from fedmix_server.storage.run_folder import RunFolder

FEDMIX = [sys.executable, "-P", "-m", "fedmix"]
SITES = 5


def deal_classes(train, work):
    """Class k goes to site k mod 5. A table's last column is its label."""
    if train.is_dir():
        sites = [work / f"site{number}" for number in range(SITES)]
        for index, folder in enumerate(sorted(filter(Path.is_dir, train.iterdir()))):
            if not (target := sites[index % SITES] / folder.name).exists():
                shutil.copytree(folder, target)
        return sites
    with train.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    classes = sorted({row[-1] for row in rows})
    sites = [work / f"site{number}.csv" for number in range(SITES)]
    for number, site in enumerate(sites):
        own = set(classes[number::SITES])
        with site.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *(row for row in rows if row[-1] in own)])
    return sites


def sites_run(sites, settings, folder):
    """Returns the seconds on the clock and on the processors. New secrets give new splits."""

    def start(name, *words):
        environment = os.environ | {"XDG_STATE_HOME": str(folder / name)}
        with (folder / f"{name}.log").open("w") as log:
            return subprocess.Popen([*FEDMIX, *words], env=environment, stdout=log, stderr=log)

    before, invite = os.times(), folder / "keys" / "invite.json"
    settings = ["data.source=sites", f"partition.clients={len(sites)}", *settings]
    options = ["--listen", "127.0.0.1:0", "--out", folder / "run", "--secrets", invite.parent]
    server = start("server", "server", *options, *(f"--set={each}" for each in settings))
    while not invite.exists() and server.poll() is None:
        time.sleep(0.05)
    joining = ["client", "--invite", invite, "--wait", "60"]
    workers = [start(path.stem, *joining, "--data", path, "--name", path.stem) for path in sites]
    if any(process.wait() for process in [*workers, server]):
        for process in [*workers, server]:
            process.terminate()
        sys.exit("\n".join(log.read_text()[-1500:] for log in folder.glob("*.log")))
    spent = np.subtract(os.times(), before)
    return {"seconds": spent[4], "cpu_seconds": spent[2] + spent[3]}


def features(paths, run):
    schema, request = run.schema(), Request.of(run.experiment().data)
    datasets = [read_dataset(path, request) for path in paths]
    x = np.concatenate([encode(each.inputs, schema, Hardware()) for each in datasets])
    return x, np.concatenate([each.known_labels.targets(schema) for each in datasets])


def accuracy(run, test):
    if run.schema().tuned:
        return fedmix.evaluate(run.path, test).accuracy
    head, (x, y) = build_model(run.experiment(), run.schema()), features([test], run)
    head.load_state_dict(run.weights())
    return (head(torch.from_numpy(x)).argmax(1).numpy() == y).mean()


def figures_of(run, test):
    rounds = list(run.metrics)
    return {
        "accuracy": accuracy(run, test),
        "validation_loss": run.delivered_metrics().validation_loss,
        "rounds": len(rounds),
        "delivered_round": run.delivered_metrics().round,
        "seconds_a_round": np.mean([each.seconds for each in rounds]),
        "update_bytes": rounds[-1].tensor_bytes["update"] / rounds[-1].clients,
        "backbone_bytes": (run.path / "backbone/model.safetensors").stat().st_size,
    }


def pooled(sites, test, run):
    """On every training record, with the penalty that three-fold cross-validation picks."""
    model = LogisticRegressionCV(
        Cs=[0.01, 0.03, 0.1, 0.3, 1], cv=3, max_iter=500, scoring="accuracy"
    )
    return model.fit(*features(sites, run)).score(*features([test], run))


def show(name, figures):
    print(
        name, json.dumps({key: round(float(each), 4) for key, each in figures.items()}), flush=True
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-pooled", action="store_true")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(args.work / "cache")
    sites = deal_classes(args.train, args.work)
    for _ in range(args.runs):
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=args.work))
        times, run = sites_run(sites, args.set, folder), RunFolder(folder / "run")
        show(folder.name, figures_of(run, args.test) | times)
        if run.schema().tuned:
            show("  its head", figures_of(run := run.head, args.test))
    if not args.no_pooled:
        show("pooled", {"accuracy": pooled(sites, args.test, run)})


if __name__ == "__main__":
    main()
