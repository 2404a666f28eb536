"""benchmarks/cifar10.py, cut down to run on a CPU."""

import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import fedmix
from fedmix.sweep import schedule
from fedmix.sweep.spec import load_sweep
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_server.storage.run_folder import RunFolder
from support.deployment import ROOT
from support.public_sets import images, write_parquet


@pytest.mark.parametrize("preset", ["cifar10", "cifar100"])
def test_the_cifar_presets_have_momentum_and_weight_decay(preset):
    train = load_experiment(preset).train
    assert (train.momentum, train.weight_decay) == (0.9, 1e-4)


def test_each_seed_runs_every_row_and_the_default_is_the_recipe_as_it_comes():
    cells = load_sweep(ROOT / "benchmarks/cifar10.toml").cells
    first = {cell.name.removesuffix("/seed-0"): cell.experiment for cell in cells[:6]}
    assert list(first)[:5] == ["fedmix", "fedavg", "default", "globalmix", "naivemix"]
    assert first["fedmix"].resolved() == load_experiment("cifar10").resolved()
    default, usual = first["default"], load_experiment("cifar10-small")
    for key, value in usual.resolved().items():
        if key not in ("rounds", "model.name", "train.epochs", "train.lr", "train.augment"):
            assert default.value(key) == value, key
    assert (default.train.momentum, first["default-momentum"].train.momentum) == (0, 0.9)


def test_chosen_rows_run_in_the_order_given(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cifar10 import with_rows

    sweep = load_sweep(ROOT / "benchmarks/cifar10.toml")
    chosen = with_rows(sweep, ["default", "fedavg", "default"])
    assert [row.method for row in chosen.rows] == ["default", "fedavg"]
    assert with_rows(sweep, []) == sweep
    with pytest.raises(InputError, match="no row fedsgd"):
        with_rows(sweep, ["fedsgd"])


@pytest.mark.slow
def test_it_stops_at_its_budget_and_goes_on_from_a_moved_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import cifar10

    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for split, count in {"train": 200, "test": 20}.items():
        file = tmp_path / f"data/{split}-00000-of-00001.parquet"
        write_parquet(file, *images(count, (3, 32, 32)), ("img", "label"))
    small = ["seeds=[0]", "methods=['fedmix']", "rounds=60", "model.name=lenet-small"]
    small += ["partition.kind=iid", "partition.clients=4", "clients_per_round=2"]

    def call(out, data):
        words = [f"--out={out}", f"--data={data}", "--device=cpu", "--models", "own-mlp"]
        monkeypatch.setattr(sys, "argv", ["", *words, *(f"--set={each}" for each in small)])
        with pytest.raises(SystemExit) as ended:
            cifar10.main()
        return ended.value.code

    def clock():  # the budget is spent once the run has a few rounds
        return time.monotonic() + 1e6 * (RunFolder("first/fedmix/seed-0").metrics.count() > 3)

    monkeypatch.setattr(cifar10, "show_log", lambda: None)
    monkeypatch.setattr(cifar10.signal, "signal", lambda *_: None)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    assert call("first", "data") == 75
    assert "unfinished: seed 0" in capsys.readouterr().out

    shutil.move("first", "second")
    shutil.move("data", "moved")
    run = RunFolder("second/fedmix/seed-0")
    assert len(run.checkpoints.rounds()) == 1
    assert call("second", "moved") == 0
    assert "Checks of own-mlp: passed" in capsys.readouterr().out
    assert (run.path / "run.log").read_text().count("Round 1/") == 1
    experiment = load_experiment(run.experiment(), {"data.path": "moved"})
    whole = RunFolder(fedmix.run(experiment, out="whole", workers=1, device="cpu").folder)
    assert [m.test_loss for m in run.metrics] == [m.test_loss for m in whole.metrics]

    subprocess.run(["git", "init", "-q", "second"], check=True)
    subprocess.run(["git", "add", "."], cwd="second", check=True)
    subprocess.run(["git", "clean", "-qfdx"], cwd="second", check=True)
    kept = {file.name: file.read_text() for file in run.path.iterdir()}
    assert kept.keys() == {"experiment.toml", "metrics.jsonl", "run.json"}
    assert str(tmp_path) not in "".join(kept.values())
    assert call("second", "moved") == 0
    assert (run.path / "metrics.jsonl").read_text() == kept["metrics.jsonl"]
