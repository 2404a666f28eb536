"""The example's own logic, with a shell script in place of Slurm's srun."""

import os
import sys
from pathlib import Path

import pytest

from support.deployment import ROOT, inside, network_namespace, read_metrics, run, workers_in

pytestmark = pytest.mark.cluster

TWO_TASKS = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
"$@" &
"$@" && wait $!
"""


@pytest.fixture
def sbatch(tmp_path):
    (tmp_path / "srun").write_text(TWO_TASKS)
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def submit(*words, **variables):
        variables = os.environ | {"PATH": path, "SLURMD_NODENAME": "localhost"} | variables
        with network_namespace() as node:
            script = [*inside(node), "bash", ROOT / "deploy/slurm/fedmix.sbatch", *words]
            done = run(*script, check=False, cwd=tmp_path, env=variables)
        assert not list(tmp_path.glob(".fedmix-secrets*"))
        return done

    return submit


def test_a_job_trains_on_every_task_and_ends(sbatch, tmp_path):
    done = sbatch("--set", "rounds=3")

    assert done.returncode == 0, done.stderr
    assert len(workers_in(read_metrics(tmp_path / "runs/demo"))) == 2


def test_a_job_fails_rather_than_waits(sbatch):
    assert sbatch("--set", "round=3").returncode == 2
    assert sbatch(FEDMIX_CLIENT_ARGS="--benchmark-data absent").returncode != 0
