"""Times each feature outside the training step, on a usual input and on one ten times as large.

Inputs are made up, and every read starts from an empty cache.
"""

import csv
import io
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import fedmix
from fedmix.report import write_report
from fedmix_client.engines.choice import make_engine
from fedmix_client.means.sharing import release_means
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.partitions import deal
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.evaluation import evaluate
from fedmix_common.models import build_model
from fedmix_common.tensors.codec import pack
from fedmix_common.updates.state import GlobalState
from fedmix_server.means.pooling import make_pool
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder
from measure import FEDMIX, memory_mb
from workloads import job_of, train

RNG, CPU = np.random.default_rng(0), torch.device("cpu")


def experiment_of(settings):
    return fedmix.load_experiment(fedmix.Experiment(), settings)


def reading(path, source="files"):
    experiment = experiment_of({"data.source": source, "partition.kind": "iid"})
    return lambda: load_benchmark(experiment, path)


def columns(rows):
    table = {f"x{n}": RNG.normal(size=rows).round(3) for n in range(20)}
    return table | {name: RNG.choice(list("abcd"), rows) for name in ("ward", "label")}


def encoded(side, kind):
    file = io.BytesIO()
    Image.fromarray(RNG.integers(256, size=(8, 8, 3), dtype="uint8")).resize((side, side)).save(
        file, kind
    )
    return file.getvalue()


def csv_rows(root, rows):
    table = columns(rows)
    with (root / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [table, *zip(*(v.tolist() for v in table.values()), strict=True)]
        )
    return reading(root / "rows.csv")


def parquet_rows(root, rows):
    pq.write_table(pa.table(columns(rows)), root / "rows.parquet")
    return reading(root / "rows.parquet")


def npz_images(root, count):
    np.savez(
        root / "a.npz",
        x=RNG.integers(256, size=(count, 28, 28), dtype="uint8"),
        y=np.arange(count) % 10,
    )
    return reading(root / "a.npz")


def jpeg_files(root, count):
    for index in range(count):
        (root / "photos" / str(index % 4)).mkdir(parents=True, exist_ok=True)
        (root / "photos" / str(index % 4) / f"{index}.jpg").write_bytes(encoded(256, "JPEG"))
    return reading(root / "photos")


def parquet_images(root, count):
    images = [{"bytes": encoded(32, "PNG"), "path": None} for _ in range(100)]
    for split, rows in (("train", count), ("test", 100)):
        table = pa.table({"img": images * (rows // 100), "label": np.arange(rows) % 10})
        pq.write_table(table, root / f"{split}-00000-of-00001.parquet")
    return reading(root, "cifar10")


def leaf_images(root, count):
    user = {"x": RNG.random((100, 784)).round(3).tolist(), "y": [n % 10 for n in range(100)]}
    users = {f"u{n}": user for n in range(count // 100)}
    (root / "leaf.json").write_text(json.dumps({"users": list(users), "user_data": users}))
    return reading(root / "leaf.json")


def dirichlet_clients(root, clients):
    settings = {"partition": {"kind": "dirichlet", "alpha": 0.01, "clients": clients}}
    partition, labels = experiment_of(settings).partition, RNG.integers(10, size=100 * clients)
    return lambda: deal(labels, partition, 0)


def made_up(count, model, settings=None):
    shape, classes = ((80,), 80) if model == "lstm" else ((3, 32, 32), 10)
    kind, scale = ("text", ()) if model == "lstm" else ("image", (64.0,))
    names = tuple(map(str, range(classes)))
    schema = DataSchema(kind=kind, input_shape=shape, classes=names, mean=scale, std=scale)
    x = torch.randint(80, (count, *shape), dtype=torch.uint8)
    share = Subset(Records(x, torch.arange(count) % classes), torch.arange(count))
    experiment = experiment_of({"model.name": model, **(settings or {})})
    return experiment, share, schema


def means_and_pool_of_images(root, count):
    experiment, share, schema = made_up(count, "mlp", {"means.group_size": 10})
    return lambda: make_pool([release_means(experiment, schema, "a", 0, share)], 0, 1)


def lstm_training_windows(root, count):
    experiment, share, schema = made_up(count, "lstm", {"recipe": "plain", "train.epochs": 1})
    engine = make_engine(experiment, schema, lambda: build_model(experiment, schema), CPU)
    pool = release_means(experiment, schema, "a", 0, share)
    return lambda: train(engine, [job_of(experiment, "a", 1, share, pool, {})])


def evaluation_images(root, count):
    experiment, share, schema = made_up(count, "lenet-small")
    model = build_model(experiment, schema)
    return lambda: evaluate(model, schema, share)


def stored_run(root, rounds, megabytes):
    folder, experiment = RunFolder(root / "run"), experiment_of({"rounds": rounds + 1})
    with folder.opened(experiment, ""):
        common = {"loss": 1, "seconds": 1, "clients": 10, "participants": ["a"] * 10, "workers": []}
        lines = (RoundMetrics(round=n + 1, accuracy=RNG.random(), **common) for n in range(rounds))
        (folder.path / "metrics.jsonl").write_text(
            "".join(m.model_dump_json() + "\n" for m in lines)
        )
        folder.checkpoints.save(GlobalState(rounds, pack({"w": torch.ones(megabytes * 250_000)})))
    return folder, experiment


def resume_megabytes(root, megabytes):
    folder, experiment = stored_run(root, 36 * megabytes, megabytes)

    def resume():
        with folder.opened(experiment, ""):
            return folder.checkpoints.newest(), list(folder.metrics)

    return resume


def report_rounds(root, rounds):
    folder, _ = stored_run(root, rounds, 1)
    return lambda: write_report(folder)


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def start_up(root):
    def timed(*words):
        return seconds(
            lambda: subprocess.run([*FEDMIX, *words], check=True, capture_output=True, cwd=root)
        )

    print(f"\n`fedmix --help`: {timed('--help'):.2f} s")
    print(f"`fedmix run --set rounds=1`: {timed('run', '--set=rounds=1', '--out=one'):.1f} s")
    print(f"`fedmix run`: {timed('run'):.1f} s")
    words = ["--set=rounds=1000000", "--listen=127.0.0.1:0", "--secrets=keys", "--out=idle"]
    server = subprocess.Popen(
        [*FEDMIX, "server", *words], cwd=root, stderr=subprocess.PIPE, text=True
    )
    next(line for line in server.stderr if "Listening" in line)
    worker = subprocess.Popen(
        [*FEDMIX, "client", "--invite=keys/invite.json"], cwd=root, stderr=subprocess.DEVNULL
    )
    next(line for line in server.stderr if "has joined" in line)
    sizes = [memory_mb(worker.pid, field) for field in ("VmRSS", "RssAnon")]
    print("An idle worker: {:.0f} MB resident, of which {:.0f} MB is its own".format(*sizes))
    for process in (server, worker):
        process.kill()
        process.communicate()


USUAL_SIZES = {
    csv_rows: 20_000,
    parquet_rows: 20_000,
    npz_images: 10_000,
    jpeg_files: 400,
    parquet_images: 5000,
    leaf_images: 2000,
    dirichlet_clients: 1000,
    means_and_pool_of_images: 10_000,
    lstm_training_windows: 20,
    evaluation_images: 10_000,
    resume_megabytes: 14,
    report_rounds: 500,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Feature | Size | Seconds | At ten times the size |\n|---|---|---|---|")
    for feature, size in USUAL_SIZES.items():
        times = []
        for factor in (1, 1, 10):  # the first pays for imports
            with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                times.append(seconds(feature(Path(root), factor * size)))
        name = feature.__name__.replace("_", " ")
        print(f"| {name} | {size:,} | {times[1]:.3f} | {times[2]:.3f} |", flush=True)
    with tempfile.TemporaryDirectory() as root:
        os.environ |= dict.fromkeys(("XDG_CACHE_HOME", "XDG_STATE_HOME"), root)
        start_up(root)
