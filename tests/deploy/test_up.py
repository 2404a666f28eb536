import json
import secrets
from contextlib import ExitStack

import pytest

from fedmix_client.site.secret import site_secret
from support.deployment import (
    FEDMIX,
    METHOD,
    read_metrics,
    run,
    wait_until,
    workers_in,
    write_digit_tables,
)

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

IMAGE = "fedmix:cpu"


class Coordinator:
    """In a container, since the engine's network need not be this process's.

    It gets the folder's Python files in /tmp.
    """

    def __init__(self, engine, folder, *words):
        self.container = engine.containers.create(
            IMAGE,
            ["server", "--listen=0.0.0.0", "--secrets=/secrets", "--out=runs/run", *words],
        )
        for file in folder.glob("*.py"):
            run("docker", "cp", file, f"{self.container.id}:/tmp")
        self.container.start()
        self.invite, self._folder = folder / "invite.json", folder

    def joining_options(self):
        wait_until(lambda: self._copy("/secrets/invite.json"), "the invite")
        self.container.reload()
        address = self.container.attrs["NetworkSettings"]["Networks"]["bridge"]["IPAddress"]
        return ["--invite", self.invite, "--server", address, "--image", IMAGE, "--gpus=none"]

    def metrics(self):
        assert self.container.wait(timeout=600)["StatusCode"] == 0, self.container.logs()
        assert self._copy("/work/runs/run/metrics.jsonl")
        return read_metrics(self._folder)

    def _copy(self, path):
        source = f"{self.container.id}:{path}"
        return run("docker", "cp", source, self._folder, check=False).returncode == 0


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(engine, tmp_path, cleanup):
    def start(*words):
        coordinator = Coordinator(engine, tmp_path, *words)
        cleanup.callback(coordinator.container.remove, force=True)
        return coordinator

    return start


@pytest.fixture
def new_name(cleanup):
    def make():
        name = f"test-{secrets.token_hex(4)}"
        cleanup.callback(run, *FEDMIX, "down", "--name", name)
        return name

    return make


def containers_of(engine, name):
    return engine.containers.list(all=True, filters={"label": f"fedmix.up={name}"})


def test_up_runs_a_federation_and_down_removes_it(engine, serve, new_name):
    coordinator, name = serve("--set=rounds=5"), new_name()
    up = [*FEDMIX, "up", *coordinator.joining_options(), "--name", name, "--workers=2"]

    output = run(*up).stdout
    again = run(*up, check=False)

    assert (again.returncode, "already up" in again.stderr) == (3, True)
    metrics = coordinator.metrics()
    assert len(metrics) == 5
    assert workers_in(metrics) == {f"{name}-1", f"{name}-2"}
    token, workers = (
        json.loads(coordinator.invite.read_text())["token"],
        containers_of(engine, name),
    )
    assert [worker.wait(timeout=60)["StatusCode"] for worker in workers] == [0, 0]
    for worker in workers:
        assert token not in output + json.dumps(worker.attrs) + worker.logs().decode()
        assert {mount["Type"] for mount in worker.attrs["Mounts"]} == {"volume"}

    run(*FEDMIX, "down", "--name", name)
    assert containers_of(engine, name) == []


def test_a_site_reads_private_files_and_keeps_its_ledger(
    engine, serve, new_name, cleanup, tmp_path
):
    table = write_digit_tables(tmp_path / "data")["north"]
    table.chmod(0o600)
    if table.stat().st_uid == 0:
        run("chown", "1234:1234", table)
    user = f"{table.stat().st_uid}:{table.stat().st_gid}"
    (tmp_path / "widths.py").write_text("HIDDEN = 8")
    (tmp_path / "net.py").write_text(
        "import widths\nfrom torch.nn import Linear, Sequential\n"
        "def make(shape, classes):\n"
        "    return Sequential(Linear(*shape, widths.HIDDEN), Linear(widths.HIDDEN, classes))\n"
    )
    settings = ["data.source=sites", "data.label=label", "partition.clients=1", "rounds=2"]
    coordinator = serve(*(f"--set={each}" for each in [*settings, "model.name=/tmp/net.py:make"]))
    volume = f"fedmix-test-{secrets.token_hex(4)}"
    cleanup.callback(run, "docker", "volume", "rm", "--force", volume)
    name, native_secret = new_name(), site_secret()

    run(
        *(*FEDMIX, "up", *coordinator.joining_options(), "--name", name, "--follow"),
        *("--data", table, "--user", user, "--state-volume", volume, "--min-group=20"),
        "--min-sites=1",
        *("--model", f"{tmp_path}/net.py:make"),
    )

    assert [line["participants"] for line in coordinator.metrics()] == [[name], [name]]
    assert len(containers_of(engine, name)) == 1
    run(*FEDMIX, "down", "--name", name)
    look = "cd /state/fedmix; ls ledger; od -An -tx1 site-secret | tr -d ' \n'"
    looker = engine.containers.run(
        IMAGE, ["-c", look], entrypoint="sh", user=user, volumes=[f"{volume}:/state"], detach=True
    )
    cleanup.callback(looker.remove, force=True)
    looker.wait()  # following the log can miss its end
    entry, kept_secret = looker.logs().split()
    assert entry.endswith(b".safetensors")
    assert kept_secret.decode() == native_secret.hex()


def test_up_gives_its_workers_a_users_method(serve, new_name, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    coordinator = serve("--set=rounds=1", "--set=method.name=/tmp/mine.py:Mine")
    options = [*coordinator.joining_options(), "--name", new_name(), "--workers=1", "--follow"]

    run(*FEDMIX, "up", *options, "--method", f"{tmp_path}/mine.py:Mine")

    assert coordinator.metrics()[0]["loss"] == pytest.approx(0.5)


def test_a_refused_worker_fails_up_with_its_exit_code(engine, serve, new_name):
    coordinator, name = serve(), new_name()
    options = [*coordinator.joining_options(), "--name", name]
    invite = json.loads(coordinator.invite.read_text())
    coordinator.invite.write_text(json.dumps(invite | {"token": "wrong"}))

    done = run(*FEDMIX, "up", *options, "--workers=1", "--follow", check=False)

    assert done.returncode == 4
    assert "does not accept this invite" in done.stdout

    no_gpu = run(*FEDMIX, "up", *options, "--gpus=99", check=False)
    assert (no_gpu.returncode, "no GPU 99" in no_gpu.stderr) == (2, True)
    no_image = run(*FEDMIX, "up", *options, "--image=fedmix:absent", check=False)
    assert (no_image.returncode, "docker build" in no_image.stderr) == (2, True)
