import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from fedmix.cli import app
from fedmix.launch.command import client_options
from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import FedmixError, InputError
from fedmix_server.progress.status_file import read_status
from support.federation import eventually, small
from support.processes import SMALL_RUN, children_of, command, fedmix, is_alive

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_demo_learns_and_leaves_its_run_folder(tmp_path):
    done = fedmix("run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "runs" / "demo"
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == list(range(1, 101))
    assert lines[-1]["accuracy"] >= 0.9 and f"{lines[-1]['accuracy']:.1%}" in done.stdout
    assert f"{lines[-1]['accuracy']:.1%}" in (folder / "report.html").read_text()
    assert (folder / "model.safetensors").exists() and (folder / "experiment.toml").exists()
    refused = fedmix("run", "--set", "seed=1", cwd=tmp_path)
    assert (refused.returncode, "seed was 0 and is now 1" in refused.stderr) == (3, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--set", "round=1"], "Did you mean rounds"),
        (["run", "--rounds", "5"], "Did you mean --set rounds=5?"),
        (["client", "--invite", "absent.json", "--await-extension"], "Cannot read the invite"),
        (["client", "--invite", "absent.json", "--epsilon", "1"], "options are a site's"),
        (["status", "."], "not a run folder"),
        (["invite", ".", "north"], "Start `fedmix server` first"),
    ],
)
def test_a_mistake_gets_one_message_and_starts_nothing(tmp_path, words, message):
    done = fedmix(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("server --clients-per-round=3", "--set clients_per_round=3"),
        ("run demo --lr 0.1", "--set train.lr=0.1 or --set aggregate.lr=0.1"),
        ("run --train.epochs 2", "--set train.epochs=2"),
        ("run --method fedavg", "--set method.name=fedavg"),
        ("run --data a.csv", "--set data.path=a.csv"),
        ("inspect --seed --out x", "--set seed=VALUE"),
    ],
)
def test_an_option_that_names_a_key_gets_the_set_that_was_meant(words, hint):
    with pytest.raises(InputError) as raised:
        app(words.split())
    assert str(raised.value).endswith(f"Did you mean {hint}?")


def test_containers_are_told_to_await_an_extension(tmp_path):
    assert "--await-extension" in client_options(WorkerPlan(tmp_path, await_extension=True))
    assert "--await-extension" not in client_options(WorkerPlan(tmp_path))


@pytest.mark.parametrize("open_ends", [os.pipe, pty.openpty])
def test_a_coordinator_and_a_worker_outlive_their_terminal(tmp_path, open_ends):
    ours, theirs = open_ends()
    streams = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    places = ["--out", tmp_path / "run", "--secrets", tmp_path / "keys", "--listen=127.0.0.1:0"]
    processes = [subprocess.Popen(command("server", *SMALL_RUN, *places), **streams)]
    try:
        eventually((invite := tmp_path / "keys/invite.json").exists)
        processes.append(subprocess.Popen(command("client", "--invite", invite), **streams))
        os.close(theirs)
        shown = b""
        while b"Joined as" not in shown:
            shown += os.read(ours, 2**16)
        os.close(ours)
        for process in processes:
            process.send_signal(signal.SIGHUP)
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert read_status(tmp_path / "run").state == "finished"


def test_exit_codes_are_distinct_and_documented(pytestconfig):
    codes = [kind.exit_code for kind in FedmixError.__subclasses__() if "exit_code" in vars(kind)]
    page = (pytestconfig.rootpath / "docs" / "cli.md").read_text()
    assert len(set(codes)) == len(codes) and all(f"| {code} |" in page for code in codes)


def test_workers_and_probes_can_dial_before_torch_is_imported():
    imports = "import sys, fedmix.cli, fedmix.joining, fedmix.health, fedmix_server.trust.secrets"
    script = f"{imports}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@needs_proc
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_a_stopped_run(tmp_path, stop, code):
    words = command("run", *SMALL_RUN, "--set=rounds=1000000", "--workers=1", "--out", tmp_path)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            next(line for line in run.stderr if line.startswith("Round 2/"))
            (worker,) = children_of(run.pid)
            assert read_status(tmp_path).state == "running"
        finally:
            os.killpg(run.pid, stop)
        assert "Traceback" not in run.stderr.read()
    assert (run.returncode, read_status(tmp_path).state) == (code, "stopped")
    eventually(lambda: not is_alive(worker), 10)
    platforms = json.loads((tmp_path / "run.json").read_text())["platforms"]
    assert "threads 1," in platforms[0]


@needs_proc
def test_a_worker_keeps_to_the_cores_that_it_has(lab):
    server = lab.serve(small())
    words = command("client", "--invite", server.secrets.common_invite, "--threads=8")
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    subprocess.run([*one_core, *words], check=True, env=os.environ | {"OMP_NUM_THREADS": "8"})
    assert "threads 1," in server.finished().info().platforms[0]
