import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedmix.cli import app
from fedmix.launch.ray_cluster import Demand, demand_for
from fedmix.launch.user_files import pack_user_files
from fedmix.sweep.outcome import read_outcome
from fedmix.sweep.process import LocalRunner, RunProcess
from fedmix.sweep.schedule import run_cells
from fedmix.sweep.spec import load_sweep
from fedmix.sweep.sweeping import run_sweep
from fedmix_common.errors import InputError
from fedmix_server.storage.run_folder import RunFolder
from support.deployment import METHOD

SMALL = "\n[set]\nrounds = 2\nclients_per_round = 2\n"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "sweep.toml").write_text(text + SMALL)
        return tmp_path / "sweep.toml"

    return write


def processes_with(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark.encode() in (process / "environ").read_bytes():
                found.append(process.name)
        except OSError:
            continue
    return found


def test_ctrl_c_leaves_no_process_and_the_sweep_resumes_past_a_divergence(write, tmp_path):
    path = write('methods = { fedavg = {}, wild = { method.name = "fedavg", train.lr = 1e30 } }')
    out, mark = tmp_path / "out", f"mark-{tmp_path}"
    command = [sys.executable, "-m", "fedmix", "sweep", path, f"--out={out}", "--jobs=1"]
    sweep = subprocess.Popen([*command, "--set=rounds=99999"], env=os.environ | {"MARK": mark})
    folder = RunFolder(out / "fedavg/seed-0")
    while folder.metrics.count() < 2:
        assert sweep.poll() is None
        time.sleep(0.05)
    assert len(processes_with(mark)) == 3  # the sweep, a coordinator and a worker
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait() == 130
    assert not processes_with(mark)

    # The folder refuses fewer rounds than it was started with.
    rounds = folder.metrics.count() + 1
    stored = folder.path / "experiment.toml"
    stored.write_text(stored.read_text().replace("99999", str(rounds)))
    words = ["sweep", str(path), f"--out={out}", f"--set=rounds={rounds}", "--format=csv"]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    accuracy = round(list(folder.metrics)[-1].accuracy, 6)
    assert result.stdout.splitlines()[1:] == [
        f"fedavg,{accuracy},,1,1,",
        "wild,,,1,0,diverged: seed 0",
    ]
    assert result.exit_code == 0
    assert (folder.path / "run.log").read_text().count("Round 1/") == 1
    assert (out / "table.csv").read_text() == result.stdout
    assert CliRunner().invoke(app, [*words, "--table-only"]).stdout == result.stdout


def test_a_users_method_runs_beside_the_bounds(write, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    path = write('methods = ["alone", "pooled", "mine.py:Mine"]\ngrid.method.options.tau = [7]')
    sweep = load_sweep(path, {"train.steps": 2})
    table = run_sweep(sweep, tmp_path / "out")
    table.raise_failures()
    last = [list(RunFolder(tmp_path / "out" / cell.name).metrics)[-1] for cell in sweep.cells]
    rows = list(csv.DictReader(table.csv().splitlines()))
    assert [row["method"] for row in rows] == ["alone", "pooled", "Mine"]
    assert [float(row["accuracy"]) for row in rows] == [round(m.accuracy, 6) for m in last]
    assert last[2].loss == pytest.approx(7)


def test_an_option_that_a_method_lacks_stops_the_sweep_before_any_run(write, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    sweep = load_sweep(write('methods = ["fedavg", "mine.py:Mine"]\ngrid.method.options.t = [1]'))
    with pytest.raises(InputError, match=r"Cell Mine/.*mine\.py, line 6.*do not fit"):
        run_sweep(sweep, tmp_path / "out")
    assert not (tmp_path / "out/fedavg").exists()


def test_run_says_how_to_name_a_method():
    result = CliRunner().invoke(app, ["run", "--method", "x.py:X"])
    assert "Did you mean --set method.name=x.py:X?" in str(result.exception)


def test_a_run_that_cannot_start_is_a_failed_cell_with_its_reason(write, tmp_path):
    cell = load_sweep(write('methods = ["fedavg"]')).cells[0]
    run = RunProcess("roundz = 1", tmp_path / cell.name, "cpu", 1)
    while not run.has_ended():
        time.sleep(0.05)
    run.close()
    outcome = read_outcome(tmp_path, cell)
    assert (outcome.state, outcome.error) == ("failed", "Unknown key roundz. Did you mean rounds?")


def test_a_split_that_the_data_cannot_give_stops_the_sweep_before_any_run(write, tmp_path):
    sweep = load_sweep(write('methods = ["fedavg"]\ngrid.partition.classes_per_client = [2, 11]'))
    with pytest.raises(InputError, match=r"Cell fedavg/partition\.classes_per_client=11"):
        run_sweep(sweep, tmp_path / "out")
    assert not (tmp_path / "out/fedavg").exists()


def test_table_only_runs_and_writes_nothing(write, tmp_path):
    words = ["sweep", str(write('methods = ["fedavg"]')), f"--out={tmp_path}/out", "--table-only"]
    assert "not started: seed 0" in CliRunner().invoke(app, words).stdout
    assert not (tmp_path / "out").exists()


def test_each_gpu_has_one_run_at_a_time(write, tmp_path, monkeypatch):
    busy, used = set(), []

    class FakeRun:
        def __init__(self, experiment, folder, device, workers, environment):
            self.gpu, self.polls = environment["CUDA_VISIBLE_DEVICES"], 0
            assert (device, self.gpu in busy) == ("cuda", False)
            busy.add(self.gpu)
            used.append(self.gpu)

        def has_ended(self):
            self.polls += 1
            return self.polls >= (3 if self.gpu == "5" else 1)

        def close(self):
            busy.remove(self.gpu)

    monkeypatch.setattr("fedmix.sweep.process.RunProcess", FakeRun)
    cells = load_sweep(write('methods = ["fedavg"]\nseeds = [0, 1, 2, 3, 4]')).cells
    run_cells(cells, tmp_path, LocalRunner(["5", "7"], workers=1))
    assert (used, busy) == (["5", "7", "7", "7", "5"], set())


def test_a_node_keeps_its_own_copy_of_a_file_unless_that_is_stale(tmp_path):
    for name in ("net.py", "layers.py", "notes.py"):
        (tmp_path / name).write_text("ours")
    (file,) = pack_user_files(f"{tmp_path}/net.py:make", "fedavg").values()
    (tmp_path / "notes.py").unlink()
    assert file.unpack(tmp_path / "copy") == f"{tmp_path}/net.py:make"
    (tmp_path / "layers.py").write_text("stale")
    assert file.unpack(tmp_path / "copy") == f"{tmp_path}/copy/net.py:make"
    assert (tmp_path / "copy/layers.py").read_text() == "ours"


def test_ray_is_asked_for_gpus_where_it_has_any():
    nodes = [{"CPU": 3.0}, {"CPU": 5.0, "GPU": 2.0}]
    assert demand_for("auto", 2, nodes) == Demand(gpus=1, cpus=0, room=2, device="auto")
    assert demand_for("cuda", 2, nodes).device == "cuda"
    assert demand_for("auto", 2, nodes[:1]).device == "cpu"
    assert demand_for("cpu", 2, nodes) == Demand(gpus=0, cpus=2, room=3, device="cpu")
    for device, cores, message in [
        ("cuda", 1, "has no GPU"),
        ("cuda:1", 1, "takes auto, cpu or cuda"),
        ("auto", 4, "a GPU or 4 CPUs"),
    ]:
        with pytest.raises(InputError, match=message):
            demand_for(device, cores, nodes[:1])


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_without_ray_the_error_says_what_to_install(command, write, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    source = str(write('methods = ["fedavg"]')) if command == "sweep" else "demo"
    result = CliRunner().invoke(app, [command, source, f"--out={tmp_path}/out", "--ray=auto"])
    assert "pip install ray" in str(result.exception)
