"""What `fedmix up` would ask of an engine. This is all that tests its use of GPUs."""

import io
import os
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from docker.errors import APIError
from typer.testing import CliRunner

from fedmix.cli import app
from fedmix.launch.command import client_options
from fedmix.launch.containers import open_engine, up
from fedmix.launch.containers_files import archive, given_files, site_state_files
from fedmix.launch.containers_plan import ContainersPlan, Host, container_specs
from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import InputError, UnreachableError
from fedmix_common.storage import state_dir, write_atomically
from fedmix_common.wire.invite import Invite

THREE_GPUS = Host(16, {"0": "GPU-a", "1": "GPU-b", "2": "GPU-c"})
DATA = Path("/srv/scans")


def plan(gpus="auto", count=None, user=None, invite=Path("invite.json"), **worker):
    return ContainersPlan(WorkerPlan(invite, **worker), "state", None, gpus, count, user)


def pinned(specs):
    return [[gpu for ask in spec["device_requests"] for gpu in ask["DeviceIDs"]] for spec in specs]


@pytest.mark.parametrize(
    ("wanted", "host", "expected"),
    [
        (plan(), THREE_GPUS, [["GPU-a"], ["GPU-b"], ["GPU-c"]]),
        (plan("2,GPU-a,0"), THREE_GPUS, [["GPU-c"], ["GPU-a"]]),
        (plan("0,1", 3), THREE_GPUS, [["GPU-a"], ["GPU-b"], ["GPU-a"]]),
        (plan("none", 2), THREE_GPUS, [[], []]),
        (plan(), Host(2), [[], []]),
        (plan(threads=4), Host(2), [[]]),
        (plan(), Host(128), [[]] * 10),
        (plan(data=DATA), THREE_GPUS, [["GPU-a"]]),
        (plan("1", data=DATA), THREE_GPUS, [["GPU-b"]]),
        (plan(data=DATA), Host(16), [[]]),
    ],
)
def test_each_container_gets_at_most_one_gpu(wanted, host, expected):
    specs = container_specs(wanted, host)

    assert pinned(specs) == expected
    assert len({spec["name"] for spec in specs}) == len(specs)
    for spec, gpus in zip(specs, expected, strict=True):
        on_gpu = "auto" if wanted.gpus == "auto" else "cuda"
        assert f"--device={on_gpu if gpus else 'cpu'}" in spec["command"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "3"}, "no GPU 3. It has 0, 1, 2"),
        ({"gpus": "0,,1"}, "--gpus takes"),
        ({"user": "root"}, "UID:GID"),
        ({"count": 2, "data": DATA}, "exactly one client"),
        ({"gpus": "0,1", "data": DATA}, "exactly one client"),
        ({"data": DATA, "benchmark_data": DATA}, "--data for a site"),
        ({"policy": SitePolicy(epsilon=1)}, "privacy options"),
    ],
)
def test_impossible_plans_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        container_specs(plan(**options), THREE_GPUS)


def test_a_sites_rules_reach_its_worker(tmp_path):
    (tmp_path / "net.py").touch()
    policy = SitePolicy(25, 2.0, 1e-6, allow_hidden_means=True)
    site = plan(data=DATA, policy=policy, name="St. Élie", model=f"{tmp_path}/net.py:make")

    (spec,) = container_specs(site, Host(2))

    assert set(spec["command"]) >= {
        *("--min-group=25", "--epsilon=2.0", "--delta=1e-06", "--allow-hidden-means"),
        *("--data=/host/srv/scans", "--name=St. Élie", "--model=/given/model/net.py:make"),
    }
    assert "--allow-new-release" not in spec["command"]
    assert spec["name"] == "fedmix-St.__lie-1"
    mounts = {mount["Source"]: (mount["Target"], mount["ReadOnly"]) for mount in spec["mounts"]}
    assert mounts["/srv/scans"] == ("/host/srv/scans", True)
    assert mounts["state"] == ("/state", False)


@pytest.mark.parametrize(
    ("uid", "is_local", "expected"),
    [(1000, True, "1000:50"), (0, True, "10001:10001"), (1000, False, "10001:10001")],
)
def test_a_worker_is_the_local_caller_but_never_root(monkeypatch, uid, is_local, expected):
    monkeypatch.setattr(os, "getuid", lambda: uid)
    monkeypatch.setattr(os, "getgid", lambda: 50)

    assert container_specs(plan(), Host(1, is_local=is_local))[0]["user"] == expected


def test_copied_files_are_private_and_hold_no_coordinator_key(tmp_path):
    for name in ("site-secret", "ledger/a.safetensors", "secrets/run/private/keys.json"):
        write_atomically(state_dir() / name, name)
    for name in ("north.json", "net.py", "layers.py", "patients.csv"):
        (tmp_path / name).write_text(name)
    site = plan(invite=tmp_path / "north.json", model=f"{tmp_path}/net.py:make")

    content = archive(given_files(site) | site_state_files(), "12:34")

    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        assert {entry.name for entry in tar if entry.isfile()} == {
            *("given/invite.json", "given/model/net.py", "given/model/layers.py"),
            *("state/fedmix/site-secret", "state/fedmix/ledger/a.safetensors"),
        }
        assert {(entry.uid, entry.gid, entry.mode & 0o077) for entry in tar} == {(12, 34, 0)}
        assert tar.extractfile("given/invite.json").read() == b"north.json"


def test_a_model_and_a_method_with_files_of_the_same_name_both_arrive(tmp_path, invite):
    for folder in ("a", "b"):
        write_atomically(tmp_path / folder / "mine.py", folder)
    specs = {"model": f"{tmp_path}/a/mine.py:make", "method": f"{tmp_path}/b/mine.py:Mine"}
    both = plan(invite=invite, **specs)

    files, command = given_files(both), container_specs(both, Host(1))[0]["command"]

    assert "--method=/given/method/mine.py:Mine" in command
    assert [files[Path("/given", role, "mine.py")] for role in specs] == [b"a", b"b"]
    with pytest.raises(InputError, match=r"absent\.py does not exist"):
        given_files(plan(invite=invite, method="absent.py:Mine"))


@pytest.mark.parametrize("command", ["client", "up"])
def test_a_plan_comes_back_whole_from_its_options(monkeypatch, command):
    sent = WorkerPlan(
        *(Path("i.json"), "hub:1", DATA, None, "north", "n.py:make", "auto", 2),
        policy=SitePolicy(25, 2.0, 1e-6, allow_hidden_means=True, allow_new_release=True),
        patience=0,
        await_extension=True,
        settings={"data.encoding": "cp1252"},
        method="m.py:Mine",
    )
    words = [word for word in client_options(sent) if word != "--device=auto"]
    got = []
    monkeypatch.setattr("fedmix.joining.run_worker", got.append)
    monkeypatch.setattr("fedmix.cli.federation_commands.outlive_terminal", MagicMock())
    monkeypatch.setattr("fedmix.launch.containers.open_engine", MagicMock())
    monkeypatch.setattr("fedmix.launch.containers.up", lambda _, p: got.append(p.worker) or [])
    follow = ["--follow"] if command == "up" else []

    CliRunner().invoke(app, [command, *words, *follow], catch_exceptions=False)

    assert [replace(each, owns_process=False) for each in got] == [sent]


@pytest.fixture
def invite(tmp_path):
    Invite(address="hub:8470", tls=True, ca="", token="t").write(tmp_path / "invite.json")
    return tmp_path / "invite.json"


@pytest.fixture
def remote_gpu_engine():
    engine = MagicMock()
    engine.api.base_url = "http+docker://ssh"
    engine.info.return_value = {"NCPU": 8}
    engine.images.get.return_value.labels = {"fedmix.torch": "cu130"}
    container = engine.containers.create.return_value
    container.wait.return_value = {"StatusCode": 0}
    container.logs.return_value = b"0, GPU-a\n1, GPU-b\n"
    return engine


def test_up_pins_the_gpus_that_the_engine_lists(remote_gpu_engine, invite):
    up(remote_gpu_engine, plan(invite=invite))

    _probe, *workers = (call.kwargs for call in remote_gpu_engine.containers.create.call_args_list)
    assert pinned(workers) == [["GPU-a"], ["GPU-b"]]


def test_up_refuses_gpus_without_cuda_and_a_relative_remote_path(remote_gpu_engine, invite):
    remote_gpu_engine.images.get.return_value.labels = {"fedmix.torch": "cpu"}

    with pytest.raises(InputError, match="no CUDA"):
        up(remote_gpu_engine, plan(invite=invite))
    with pytest.raises(InputError, match="absolute path on its machine"):
        up(remote_gpu_engine, plan(invite=invite, data=Path("scans")))


def test_up_leaves_no_worker_if_one_cannot_start(remote_gpu_engine, invite):
    first, second = remote_gpu_engine.containers.create.side_effect = MagicMock(), MagicMock()
    second.start.side_effect = APIError("no room")

    with pytest.raises(APIError):
        up(remote_gpu_engine, plan("none", 3, invite=invite))

    first.remove.assert_called_once_with(force=True)
    second.remove.assert_called_once_with(force=True)


@pytest.mark.parametrize(
    ("about", "remedy"),
    [
        ({"OperatingSystem": "Docker Desktop"}, "--advertise host.docker.internal"),
        ({"SecurityOptions": ["name=rootless"]}, "--advertise THIS"),
    ],
)
def test_an_engine_with_a_loopback_of_its_own_is_refused(remote_gpu_engine, invite, about, remedy):
    engine, container = remote_gpu_engine, remote_gpu_engine.containers.create.return_value
    engine.api.base_url = "http+docker://localhost"
    engine.info.return_value |= about
    local = plan("none", 1, invite=invite, server="127.0.0.1:8470")

    def with_host_networking():
        command = engine.containers.create.call_args.kwargs["entrypoint"]
        return {"StatusCode": subprocess.run(command).returncode}

    container.wait.return_value = {"StatusCode": 1}
    with pytest.raises(InputError, match=remedy):
        up(engine, local)
    assert len(up(engine, plan("none", 1, invite=invite))) == 1
    container.wait.side_effect = with_host_networking
    assert len(up(engine, local)) == 1


def test_a_missing_engine_gets_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")

    with pytest.raises(UnreachableError, match="DOCKER_HOST"), open_engine():
        pass


def test_a_sites_peers_are_copied_into_its_container(tmp_path):
    (invite := tmp_path / "invite.json").write_text("{}")
    (peers := tmp_path / "peers.txt").write_text(f"ed25519:{'ab' * 32} east\n")
    site = plan(invite=invite, data=Path("/srv/scans"), policy=SitePolicy(peers=peers))
    assert given_files(site)[Path("/given/peers")] == peers.read_bytes()
    assert "--peers=/given/peers" in container_specs(site, Host(1))[0]["command"]
