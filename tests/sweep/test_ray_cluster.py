"""Needs root, for the network namespace outside which these tests never start or join Ray."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import fedmix
from fedmix_server.storage.run_folder import RunFolder
from support import ray_nodes
from support.deployment import METHOD

pytestmark = pytest.mark.cluster

SMALL = {"clients_per_round": 4, "train.epochs": 1}


class Cluster:
    def __init__(self, home, gpus):
        self.local = home / "local"  # the nodes cannot see it
        self.local.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        self.environment = os.environ | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "GRPC_ENABLE_FORK_SUPPORT": "0",  # Ray Client's proxy forks while gRPC runs
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes loopback as its own address
        }
        nodes = [sys.executable, "-P", ray_nodes.__file__, self.local, str(gpus)]
        self.process = subprocess.Popen(
            ["unshare", "-n", "-m", *nodes],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self):
        line = next(line for line in self.process.stdout if line.startswith("READY"))
        news = json.loads(line.removeprefix("READY"))
        self.address = news["address"]
        self.environment["RAY_AUTH_MODE"] = news["auth"]

    def replace_second_node(self):
        print(file=self.process.stdin, flush=True)
        self.wait_until_ready()

    def start(self, *words):
        namespace = f"--net=/proc/{self.process.pid}/ns/net"
        return subprocess.Popen(
            ["nsenter", namespace, sys.executable, "-P", "-m", "fedmix", *words],
            env=self.environment,
            cwd=self.local,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def fedmix(self, *words, code=0):
        process = self.start(*words)
        output = process.communicate()[0]
        assert process.returncode == code, output
        return output


@contextmanager
def started_cluster(gpus):
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    with TemporaryDirectory() as home:  # a short path, since Ray's sockets are in it
        cluster = Cluster(Path(home), gpus)
        try:
            cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.process.communicate()


@pytest.fixture(scope="module")
def cluster():
    with started_cluster(gpus=0) as cluster:
        yield cluster


def sweep_file(cluster, name, rounds):
    keys = "".join(f"{key} = {value}\n" for key, value in SMALL.items())
    text = f'methods = ["fedavg", "fedmix"]\n[set]\nrounds = {rounds}\n{keys}'
    (cluster.local / f"{name}.toml").write_text(text)
    return [cluster.local / "runs" / name / method / "seed-0" for method in ("fedavg", "fedmix")]


def assert_equals_a_local_run(folder, scratch):
    local = fedmix.run(RunFolder(folder).experiment(), out=scratch, workers=1, device="cpu")
    name = "model.safetensors"
    assert (folder / name).read_bytes() == (local.folder / name).read_bytes()
    assert [m.accuracy for m in RunFolder(folder).metrics] == [m.accuracy for m in local.metrics]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.1)


def rounds_in(folder):
    return RunFolder(folder).metrics.count()


def test_a_sweep_uses_both_nodes_and_brings_the_results_home(cluster, tmp_path):
    cells = sweep_file(cluster, "both", rounds=3)
    assert "2 at a time" in cluster.fedmix("sweep", "both.toml", "--ray", cluster.address)
    logs = "".join((cell / "run.log").read_text() for cell in cells)
    assert "node 127.0.0.2" in logs
    assert "node 127.0.0.3" in logs

    cluster.fedmix("sweep", "both.toml", "--set", "rounds=5", "--ray", cluster.address)
    log = (cells[1] / "run.log").read_text()
    assert (log.count("Round 1/"), log.count("Round 5/5")) == (1, 1)
    assert_equals_a_local_run(cells[1], tmp_path)


def test_a_sweep_runs_through_ray_client(cluster):
    cells = sweep_file(cluster, "client", rounds=1)
    address = f"ray://127.0.0.2:{ray_nodes.CLIENT_PORT}"
    cluster.fedmix("sweep", "client.toml", '--set=methods=["fedavg"]', "--ray", address)
    assert (cells[0] / "model.safetensors").exists()


def test_one_runs_workers_are_on_both_nodes(cluster, tmp_path):
    folder = cluster.local / "one"
    words = ["run", *(f"--set={key}={value}" for key, value in SMALL.items()), f"--out={folder}"]
    process = cluster.start(*words, "--set=rounds=100000", "--ray", cluster.address)
    # A node has room for one worker, so a round with two has used both.
    wait_for(lambda: any(len(m.workers) == 2 for m in RunFolder(folder).metrics), process)
    invites = [json.loads(path.read_text()) for path in worker_invites(cluster)]
    assert [(invite["tls"], bool(invite["token"])) for invite in invites] == [(True, True)] * 2
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130, process.communicate()[0]
    assert not worker_invites(cluster)

    # The same rounds on this machine give the same model.
    reached = RunFolder(folder).checkpoints.rounds()[-1]
    local = fedmix.run(fedmix.load_experiment("demo", SMALL | {"rounds": reached}), out=tmp_path)
    expected = RunFolder(local.folder).weights()
    assert all(value.equal(expected[name]) for name, value in RunFolder(folder).weights().items())


def worker_invites(cluster):
    """Of the workers that live in the cluster's namespace."""
    ours, found = Path(f"/proc/{cluster.process.pid}/ns/net").readlink(), []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "ns/net").readlink() == ours:
                words = (process / "cmdline").read_text().split("\0")
                found += [Path(w.partition("=")[2]) for w in words if w.startswith("--invite=")]
        except OSError:
            continue
    return found


def test_a_run_finishes_on_the_cluster(cluster, tmp_path):
    cluster.fedmix("run", "--set=rounds=2", "--workers=1", "--out=short", "--ray=auto")
    assert_equals_a_local_run(cluster.local / "short", tmp_path)


def test_a_users_method_and_model_reach_nodes_that_lack_their_files(cluster, tmp_path):
    files = {
        "mine.py": METHOD,
        "layers.py": "from torch.nn import Flatten, Linear, Sequential",
        "net.py": "from layers import *\n"
        "def make(input_shape, num_classes):\n"
        "    return Sequential(Flatten(), Linear(64, num_classes))",
        "users.toml": 'methods = ["mine.py:Mine"]\nset.model.name = "net.py:make"',
    }
    for name, text in files.items():
        (cluster.local / name).write_text(text)
    for rounds in (1, 2):
        cluster.fedmix("sweep", "users.toml", f"--set=rounds={rounds}", "--ray", cluster.address)
    cell = cluster.local / "runs/users/Mine/seed-0"
    assert (cell / "run.log").read_text().count("Round 1/") == 1
    assert [m.loss for m in RunFolder(cell).metrics] == pytest.approx([0.5, 0.5])
    assert_equals_a_local_run(cell, tmp_path)

    cluster.fedmix("run", cell / "experiment.toml", "--workers=1", "--out=users", "--ray=auto")
    name = "model.safetensors"
    assert (cluster.local / "users" / name).read_bytes() == (cell / name).read_bytes()


def test_a_sweep_outlives_a_node_and_stops_on_ctrl_c(cluster):
    cells = sweep_file(cluster, "long", rounds=100_000)
    process = cluster.start("sweep", "long.toml", "--ray", cluster.address)
    wait_for(lambda: all(map(rounds_in, cells)), process)
    lost = next(cell for cell in cells if "127.0.0.3" in (cell / "run.log").read_text())
    cluster.replace_second_node()
    copied = rounds_in(lost)
    wait_for(lambda: rounds_in(lost) > copied + 5, process)
    process.send_signal(signal.SIGINT)
    assert "resumes from our copy" in process.communicate()[0]
    assert not worker_invites(cluster)
    log = (lost / "run.log").read_text()
    assert (log.count("Running on Ray node"), log.count("Round 1/")) == (2, 1)
    assert [m.round for m in RunFolder(lost).metrics] == list(range(1, rounds_in(lost) + 1))


def test_data_that_the_nodes_lack_is_named(cluster):
    (cluster.local / "rows.csv").write_text(
        "a,label\n" + "".join(f"{i % 7},{i % 2}\n" for i in range(200))
    )
    own = ["--set=data.source=files", "--set=data.path=rows.csv", "--set=partition.kind=iid"]
    output = cluster.fedmix("run", *own, "--out=own", "--ray", cluster.address, code=5)
    assert "rows.csv does not exist. Every node needs data.path" in output


def test_a_wrong_address_is_refused(cluster):
    sweep_file(cluster, "wrong", rounds=1)
    output = cluster.fedmix("sweep", "wrong.toml", "--ray=127.0.0.2:9", code=8)
    assert "No Ray cluster answers at 127.0.0.2:9" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA fails")
def test_a_node_whose_gpu_does_not_work_is_reported_and_uses_its_cpu():
    with started_cluster(gpus=1) as cluster:
        sweep_file(cluster, "no-gpu", rounds=1)
        for words in (["run", "--set=rounds=1", "--out=no-gpu"], ["sweep", "no-gpu.toml"]):
            assert "will train on its CPU" in cluster.fedmix(*words, f"--ray={cluster.address}")
