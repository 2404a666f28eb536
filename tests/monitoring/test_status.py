import io
import json
import logging
import os
import pty
import subprocess
import sys

import pytest
from rich.console import Console

from fedmix.cli.console import progress_view
from fedmix.monitoring.terminal import draw_status
from fedmix.wording import duration, situation_of
from fedmix_common.errors import InputError, WorkerError
from fedmix_server.progress.status import RunStatus, WorkerStatus
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.metrics import RoundMetrics
from support.federation import eventually, linear, small
from support.puppet import PuppetWorker
from support.sites import sites_experiment, write_site


def drawn(status):
    console = Console(file=io.StringIO(), width=100)
    console.print(draw_status(status, 8))
    return console.file.getvalue()


def test_a_live_run_says_what_it_waits_for_and_a_stopped_one_is_not_live(lab):
    server = lab.serve(small({"method.name": "fedavg"}))
    path = server.folder.path
    eventually(lambda: read_status(path).waiting_for == "a worker to join")
    worker = PuppetWorker(server.invite)
    worker.ready(fingerprint=server.plan.benchmark.fingerprint, device="cuda:3").next("task")
    eventually(lambda: "training in round 1" in (read_status(path).waiting_for or ""))
    live = read_status(path)
    assert live.state == "running"
    assert "puppet-1 cuda:3 training (4 clients)" in " ".join(drawn(live).split())

    left_by_a_kill = (path / ".status.json").read_bytes()
    server.running.stop()
    worker.close()
    assert not (path / ".status.json").exists()
    (path / ".status.json").write_bytes(left_by_a_kill)
    stopped = read_status(path)
    assert (stopped.state, stopped.workers, stopped.waiting_for) == ("stopped", [], None)


def test_the_command_prints_a_finished_run_without_importing_torch(lab):
    folder = lab.train(small())
    script = (
        "import sys; from fedmix.cli import app\n"
        "for words in (['--json'], []):\n"
        "    app(['status', sys.argv[1], *words], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, folder.path], text=True)
    status, end = json.JSONDecoder().raw_decode(printed)
    accuracy = list(folder.metrics)[-1].accuracy
    assert (status["state"], status["round"], status["accuracy"]) == ("finished", 2, accuracy)
    assert status["seconds_left"] is None
    assert "Round 2/2" in printed[end:] and f"Accuracy {accuracy:.1%}" in printed[end:]


def test_a_failed_run_says_why_and_another_folder_is_refused(lab):
    server = lab.serve(small({"model.name": "custom", "method.name": "fedavg"}), model=linear)
    worker = PuppetWorker(server.invite).ready(fingerprint=server.plan.benchmark.fingerprint)
    worker.answer(worker.next("task"), {})
    worker.next("finish")
    worker.close()
    with pytest.raises(WorkerError):
        server.finished()
    assert drawn(read_status(server.folder.path)).splitlines()[1].startswith("Failed. Training")
    with pytest.raises(InputError, match="not a run folder"):
        read_status(lab.root)


def test_a_sites_device_stays_out_of_the_run_folder(lab):
    seen = []
    experiment = sites_experiment({"partition.clients": 1, "rounds": 10**6})
    server = lab.serve(experiment, on_status=seen.append)
    server.worker(name="north", data=write_site(lab.root / "north.npz", [0, 1]))
    eventually(lambda: read_status(server.folder.path).round)
    assert [(w.name, w.device) for w in read_status(server.folder.path).workers] == [
        ("north", None)
    ]
    assert [worker.device for worker in seen[-1].workers] == ["cpu"]


def test_time_left_forgets_the_first_round_and_counts_waiting_for_the_recorder():
    def taking(number, seconds, **more):
        nobody = {"clients": 0, "participants": [], "workers": []}
        return RoundMetrics(round=number, loss=1, seconds=seconds, **nobody, **more)

    rounds = [taking(1, 90, accuracy=0.5), taking(2, 1), taking(3, 1, phase_seconds={"record": 2})]
    status = RunStatus(rounds=10).after(rounds)
    assert (status.seconds, status.seconds_left, status.accuracy) == (94, 14, 0.5)
    assert [*map(duration, (0.25, 59.99, 7260))] == ["0.25 s", "1 min 0 s", "2 h 1 min"]


def test_a_frozen_coordinator_is_not_said_to_be_working():
    assert "silent for 1 min" in situation_of(RunStatus(rounds=1, silent_seconds=60))


def test_a_thousand_workers_fit_a_screen_and_their_words_stay_text():
    idle = [
        WorkerStatus(name=f"w{n}", device="cpu", activity="idle", clients=0) for n in range(999)
    ]
    odd = WorkerStatus(name="[/b]:smile:", device="\x1b[2J", activity="training", clients=1)
    shown = drawn(RunStatus(rounds=3, workers=[*idle, odd], waiting_for="[red]x\x07"))
    assert "[/b]:smile:" in shown and "[red]x" in shown and not {"\x1b", "\x07"} & set(shown)
    assert len(shown.splitlines()) == 12 and "and 992 more: 992 idle" in shown


def test_a_terminal_gets_the_live_view(monkeypatch):
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(device, "w") as terminal, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stderr", terminal)
        with progress_view(9) as callbacks:
            callbacks["on_status"](RunStatus(rounds=9, round=4, waiting_for="north"))
            logging.getLogger("fedmix").warning("[/b] has left")
        shown = bytearray()
        eventually(lambda: shown.extend(os.read(screen, 2**16)) or b"Waiting for north." in shown)
    os.close(screen)
    assert b"Round 4/9" in shown and b"warning: [/b] has left" in shown
