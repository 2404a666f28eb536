"""What a site and a model's user need works without Unix, and the rest points to WSL."""

import subprocess
import sys
from pathlib import Path

import pytest

import fedmix
from fedmix.cli import app
from fedmix_common.errors import InputError
from support.federation import small
from support.sites import sites_experiment, write_site


def without_unix(*words):
    script = Path(__file__).with_name("without_unix.py")
    done = subprocess.run([sys.executable, "-P", script, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_site_inspects_trains_and_uses_the_model(lab):
    data = write_site(lab.root / "site.npz", [0, 1])
    server = lab.serve(sites_experiment({"partition.clients": 1}))
    invite = server.secrets.common_invite
    without_unix("client", "--invite", invite, "--data", data, "--min-sites=1")
    assert without_unix("identity", "--name=north").endswith(" north\n")
    folder = server.finished().path
    assert float(without_unix("evaluate", folder, data).split()[1]) > 0.9
    assert len(without_unix("predict", folder, data).splitlines()) == 201
    without_unix("inspect", "--data", data, "--out", lab.root / "seen")
    assert list((lab.root / "seen").iterdir())


@pytest.mark.parametrize(
    "name", ["run", "server", "status", "report", "invite", "health", "up", "down", "sweep"]
)
def test_other_commands_point_to_wsl(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(InputError, match=f"`fedmix {name}` needs Linux or macOS.*WSL"):
        app([name, "--help"])


def test_a_coordinator_started_from_python_points_to_wsl(monkeypatch, tmp_path):
    serve = fedmix.serve
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(InputError, match="WSL"):
        serve(small(), out=tmp_path, listen="127.0.0.1:0")
