import json
import os
import secrets
import shutil

import pytest

from support.deployment import METHOD, ROOT, read_metrics, run, workers_in, write_digit_tables

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

MODEL = """
import math
from torch import nn

def make(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))
"""
EXPERIMENT = """
rounds = 3
data = { source = "files", path = "../data", label = "label" }
partition = { kind = "iid", clients = 4 }
model = { name = "net.py:make" }
"""


class Project:
    def __init__(self, engine):
        self.name = f"fedmix-test-{secrets.token_hex(4)}"
        self._engine = engine

    def __call__(self, *words, check=True, **variables):
        command = ["docker", "compose", "--project-name", self.name, *words]
        return run(*command, check=check, cwd=ROOT, env=os.environ | variables)

    def exit_codes(self):
        label = f"com.docker.compose.project={self.name}"
        containers = self._engine.containers.list(all=True, filters={"label": label})
        assert {container.status for container in containers} == {"exited"}
        return [container.attrs["State"]["ExitCode"] for container in containers]


@pytest.fixture
def compose(engine):
    project = Project(engine)
    yield project
    project("down", "--volumes", "--timeout=1")


def test_twenty_replicas_all_train_and_end(compose, tmp_path):
    compose("up", "--scale", "client=20")

    assert compose.exit_codes() == [0] * 21
    compose("cp", "server:/work/runs/.", tmp_path / "results")
    folder = tmp_path / "results/demo"
    metrics = read_metrics(folder)
    assert len(metrics) == 100
    assert len(workers_in(metrics)) == 20
    assert metrics[-1]["accuracy"] >= 0.9
    assert {file.stat().st_uid for file in folder.iterdir()} == {os.getuid()}
    assert (folder / "report.html").exists()

    again = compose("up", "--scale", "client=20")
    assert "already finished" in again.stdout + again.stderr
    assert compose.exit_codes() == [0] * 21


def test_own_experiment_data_and_model_and_no_key_for_workers(compose, tmp_path):
    data, files = tmp_path / "data", tmp_path / "files"
    data.mkdir()
    files.mkdir()
    shutil.copy(write_digit_tables(tmp_path)["test"], data / "digits.csv")
    (files / "net.py").write_text(MODEL)
    (files / "mine.toml").write_text(EXPERIMENT)

    compose(
        *("up", "--scale", "client=2"),
        FEDMIX_ARGS="files/mine.toml --set rounds=4",
        FEDMIX_CLIENT_ARGS="--model files/net.py:make",
        FEDMIX_DATA=str(data),
        FEDMIX_FILES=str(files),
    )

    assert compose.exit_codes() == [0] * 3
    compose("cp", "server:/work/runs/.", tmp_path / "results")
    assert len(read_metrics(tmp_path / "results/mine")) == 4

    def files_with_keys(service):
        search = "echo uid=$(id -u); grep -rl 'PRIVATE KEY' /secrets /work /cache /state; true"
        words = ["run", "--rm", "--no-deps", "--entrypoint=sh", service, "-c", search]
        _build_log, uid, found = compose(*words).stdout.rpartition("uid=10001\n")
        assert uid, "the container does not run as the image's user"
        return found.split()

    assert files_with_keys("server") == ["/secrets/private/keys.json"]
    assert files_with_keys("client") == []


def test_own_method_trains_on_every_replica(compose, tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "mine.py").write_text(METHOD)
    method = "files/mine.py:Mine"

    compose(
        *("up", "--scale", "client=2"),
        FEDMIX_ARGS=f"--set method.name={method} --set method.options.tau=7 --set rounds=3",
        FEDMIX_CLIENT_ARGS=f"--method {method}",
        FEDMIX_FILES=str(files),
    )

    assert compose.exit_codes() == [0] * 3
    compose("cp", "server:/work/runs/.", tmp_path / "results")
    losses = [metrics["loss"] for metrics in read_metrics(tmp_path / "results/demo")]
    assert losses == pytest.approx([7] * 3)


def test_a_bad_experiment_ends_up_with_its_message(compose):
    done = compose("up", "--scale", "client=2", check=False, FEDMIX_ARGS="--set round=3")

    assert done.returncode != 0
    assert "Did you mean rounds?" in done.stdout + done.stderr


def test_the_gpu_override_builds_cuda_and_reserves_gpus(compose):
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    services = json.loads(compose(*files, "config", "--format=json").stdout)["services"]

    assert services["server"]["build"]["args"] == {"TORCH": "cu130"}
    assert services["client"]["image"] == services["server"]["image"] == "fedmix:cuda"
    (devices,) = services["client"]["deploy"]["resources"]["reservations"]["devices"]
    assert devices["count"] == -1
    assert "gpu" in devices["capabilities"]
