"""The example's own logic, with shell scripts in place of Slurm's srun and scontrol."""

import os
import sys
from pathlib import Path

import pytest

from support.deployment import (
    METHOD,
    ROOT,
    inside,
    network_namespace,
    read_metrics,
    run,
    workers_in,
)

pytestmark = pytest.mark.cluster

TWO_TASKS = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
"$@" &
"$@" && wait $!
"""
ONE_NODE = """#!/bin/bash
echo "NodeName=$3 Arch=x86_64"
echo "   NodeAddr=$NODE_ADDRESS NodeHostName=elsewhere Version=24.05"
"""


@pytest.fixture
def sbatch(tmp_path):
    for name, script in {"srun": TWO_TASKS, "scontrol": ONE_NODE}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def submit(*words, **variables):
        slurm = {"SLURMD_NODENAME": "no-host-name", "NODE_ADDRESS": "127.0.0.1"}
        variables = os.environ | {"PATH": path} | slurm | variables
        with network_namespace() as node:
            script = [*inside(node), "bash", ROOT / "deploy/slurm/fedmix.sbatch", *words]
            done = run(*script, check=False, cwd=tmp_path, env=variables)
        assert not list(tmp_path.glob(".fedmix-secrets*"))
        return done

    return submit


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_job_trains_on_every_task_and_ends(sbatch, tmp_path, address):
    done = sbatch("--set", "rounds=3", NODE_ADDRESS=address)

    assert done.returncode == 0, done.stderr
    assert len(workers_in(read_metrics(tmp_path / "runs/demo"))) == 2


def test_a_job_trains_with_a_users_method(sbatch, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    words = ["--set=rounds=1", "--set=method.name=mine.py:Mine"]
    done = sbatch(*words, FEDMIX_CLIENT_ARGS="--method mine.py:Mine")

    assert done.returncode == 0, done.stderr
    assert read_metrics(tmp_path / "runs/demo")[0]["loss"] == pytest.approx(0.5)


def test_a_job_fails_rather_than_waits(sbatch):
    assert sbatch("--set", "round=3").returncode == 2
    assert sbatch(FEDMIX_CLIENT_ARGS="--benchmark-data absent").returncode != 0
