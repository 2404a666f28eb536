"""Times fedmix's rounds with no training: the real coordinator and workers, with an echo engine.

One process for the coordinator and one for each worker, on loopback. Prints one JSON line. A round
is the time between two aggregations. Sizes are in 10^6 bytes. With --sites, each worker is a site,
and the updates are masked.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from fedmix_common.allocator import keep_freed_memory
from measure import cpu_seconds, memory_mb

VGG = [(32, 3, 3, 3), (64, 32, 3, 3), (128, 64, 3, 3), (128, 128, 3, 3), (256, 128, 3, 3)]
VGG += [(256, 256, 3, 3), (512, 4096), (512, 512), (10, 512)]


class Ballast(nn.Module):
    """18 tensors in the VGG's proportions, as in flower/rounds.py."""

    def __init__(self, megabytes):
        super().__init__()
        sizes = [size for shape in VGG for size in (math.prod(shape), shape[0])]
        scale = megabytes * 1e6 / 4 / sum(sizes)
        self.parts = nn.ParameterList(torch.randn(max(2, round(n * scale))) for n in sizes)

    def forward(self, x):
        return x.flatten(1)[:, :10] * self.parts[0][0]


def work(options):
    from fedmix.cli import main
    from fedmix_client import runner
    from fedmix_client.engines.replica import Trained

    class Echo:
        def __init__(self, experiment, _schema, make_model, _device):
            self.replica = SimpleNamespace(
                experiment=experiment, model=make_model(), precision="fp32"
            )
            self.weights = {}

        def load(self, tensors):
            self.weights.update(tensors)

        def state_dict(self):
            return self.weights

        def model_with(self, _local):
            return self.replica.model

        def train(self, jobs, deliver, _interrupted):
            for job in jobs:
                deliver(job, Trained(self, 0.0, {}, {}))

    runner.make_engine = Echo
    runner.resolve_factory = lambda _: lambda *_: Ballast(options.megabytes)
    sys.argv = ["fedmix", "client", "--supervised", "--model=ballast:make", "--threads=1"]
    sys.argv += ["--invite", options.work, *(["--data", options.data] if options.data else [])]
    main()


def write_site(path, seed):
    x = np.random.default_rng(seed).random((300, 10), np.float32)
    np.savez(path, x=x, y=np.arange(300) % 10)
    return path


def coordinate(options, root):
    from fedmix import load_experiment, planning
    from fedmix_server.recorder import Recorder

    keep_freed_memory()  # as the command does
    ends, busy, workers = [], [], []
    record = Recorder.record

    def timed_record(recorder, state, metrics, score):
        assert metrics.clients == options.clients and len(metrics.workers) == options.workers
        ends.append(time.perf_counter())
        busy.append([cpu_seconds(os.getpid()), sum(cpu_seconds(each.pid) for each in workers)])
        if options.record:
            record(recorder, state, metrics, score)

    async def start_workers(secrets, address):
        words = [sys.executable, *sys.argv, "--work", secrets.common_invite]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        for index in range(options.workers):
            own = environment | {"XDG_STATE_HOME": str(root / f"state-{index}")}
            data = ["--data", write_site(root / f"{index}.npz", index)] if options.sites else []
            workers.append(subprocess.Popen([*words, *data], stdin=subprocess.PIPE, env=own))

    Recorder.record = timed_record
    settings = {"rounds": options.rounds, "clients_per_round": options.clients}
    settings |= {"partition.clients": options.clients}
    if options.sites:  # only the last round is scored
        settings |= {"data.source": "sites", "evaluate_every": options.rounds}
    else:
        settings |= {"partition.kind": "iid", "partition.records_per_client": 10}
    settings |= {"recipe": "plain", "method.name": "fedavg", "model.name": "custom"}
    experiment = load_experiment("demo", settings | {"aggregate.compress": options.compress})
    plan = planning.plan_server(
        experiment, root / "run", root / "keys", lambda *_: Ballast(options.megabytes)
    )
    settle = 3 + options.workers
    try:
        planning.run_server(replace(plan, settle=settle, companion=start_workers, on_end=id))
    finally:
        for worker in workers:
            worker.communicate()
    rounds = len(ends) - 1
    return {
        "seconds_per_round": statistics.median(b - a for a, b in pairwise(ends)),
        "server_peak_rss_mb": round(memory_mb(os.getpid(), "VmHWM")),
        "server_cpu_per_round": round((busy[-1][0] - busy[0][0]) / rounds, 4),
        "workers_cpu_per_round": round((busy[-1][1] - busy[0][1]) / rounds, 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=15)
    parser.add_argument("--workers", type=int, help="default: one a client")
    parser.add_argument("--megabytes", type=float, default=14)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compress", choices=["bf16", "int8"])
    parser.add_argument("--record", action="store_true", help="evaluate and checkpoint each round")
    parser.add_argument("--sites", action="store_true")
    parser.add_argument("--data", help=argparse.SUPPRESS)
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.workers = options.workers or options.clients
    if options.work:
        work(options)
    with tempfile.TemporaryDirectory() as root:
        print(json.dumps(coordinate(options, Path(root))))
