import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fedmix
from fedmix_common.errors import ConflictError, StorageError
from fedmix_common.experiment import load_experiment
from fedmix_common.wire.address import Address
from fedmix_server.storage.run_folder import RunFolder
from support.federation import Lab, linear, model_hash, small
from support.puppet import PuppetWorker

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def tuned(rounds):
    """With every kind of state that a checkpoint holds."""
    aggregate = {"optimiser": "adam", "scaffold": True}
    return small({"rounds": rounds, "recipe": "tuned", "means.noise": 0.1, "aggregate": aggregate})


@pytest.fixture(scope="module")
def clean_hash(tmp_path_factory):
    return model_hash(Lab(tmp_path_factory.mktemp("clean")).train(tuned(6)).path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def rounds_in(folder):
    return [metrics.round for metrics in folder.metrics]


def test_raising_rounds_extends_a_finished_run(lab, clean_hash):
    lab.train(tuned(4))
    folder = lab.train(tuned(6), workers=2)
    assert (model_hash(folder.path), rounds_in(folder)) == (clean_hash, [1, 2, 3, 4, 5, 6])
    assert folder.experiment().rounds == 6 and folder.checkpoints.rounds() == [5, 6]


@pytest.mark.parametrize(
    "damage", [lambda old: old[:100], lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: b""]
)
def test_a_damaged_newest_checkpoint_costs_one_round(lab, caplog, clean_hash, damage):
    folder = lab.train(tuned(4))
    newest = max(folder.path.glob("checkpoints/*"))
    newest.write_bytes(damage(newest.read_bytes()))
    with (folder.path / "metrics.jsonl").open("a") as file:
        file.write('{"round": 5, "accur')
    lab.train(tuned(6))
    assert "Resuming after round 3." in caplog.messages
    assert (model_hash(folder.path), rounds_in(folder)) == (clean_hash, [1, 2, 3, 4, 5, 6])


def test_a_run_without_checkpoints_is_not_overwritten(lab):
    folder = lab.train(tuned(4))
    shutil.rmtree(folder.path / "checkpoints")
    before = contents(folder.path)
    with pytest.raises(StorageError, match="no whole checkpoint"):
        lab.train(tuned(6))
    assert contents(folder.path) == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_one_round_and_workers_wait(lab, caplog, clean_hash, monkeypatch):
    real_open, is_full = os.open, []

    def filling_open(path, *args, **options):
        return real_open(
            "/dev/full" if is_full and "partial" in str(path) else path, *args, **options
        )

    monkeypatch.setattr(os, "open", filling_open)
    server = lab.serve(tuned(6), on_round=lambda m: m.round == 4 and is_full.append(True))
    worker = server.worker()
    with pytest.raises(StorageError, match="No space left"):
        server.finished()
    is_full.clear()
    folder = lab.serve(tuned(6)).finished()
    worker.result()
    assert "Resuming after round 3." in caplog.messages
    assert (model_hash(folder.path), rounds_in(folder)) == (clean_hash, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"train.lr": 0.5}, "train.lr was 0.05 and is now 0.5"), ({"rounds": 1}, "rounds was 2")],
)
def test_another_experiment_is_refused_and_nothing_is_overwritten(lab, settings, message):
    folder = lab.train(small())
    before = contents(folder.path)
    with pytest.raises(ConflictError, match=message):
        lab.serve(small(settings))
    assert contents(folder.path) == before


def test_a_users_own_files_are_not_overwritten(lab):
    (lab.root / "run").mkdir()
    (lab.root / "run" / "experiment.toml").write_text("mine")
    with pytest.raises(ConflictError, match="not a run folder"):
        lab.serve(small())


def test_a_second_coordinator_refuses_the_same_folder_or_port(lab):
    first = lab.serve(small())
    with pytest.raises(ConflictError, match="port is taken"):
        lab.serve(small(), "other", listen=Address.parse(first.invite.address))
    with pytest.raises(ConflictError, match="Another coordinator"):
        lab.serve(small())


def test_a_finished_run_tells_late_workers_and_changes_nothing(lab):
    before = contents(lab.train(small()).path)
    server = lab.serve(small(), settle=1)
    late = PuppetWorker(server.invite)
    assert late.next("finish").exit_code == 0
    late.close()
    assert contents(server.finished().path) == before


def test_two_threads_lose_none_of_each_others_updates(tmp_path):
    def count(field):
        for number in map(str, range(50)):
            folder.update(**{field: number})
            assert getattr(folder.info(), field) == number

    folder = RunFolder(tmp_path)
    with folder.opened(small(), ""), ThreadPoolExecutor(2) as threads:
        list(threads.map(count, ["base", "fingerprint"]))


def test_a_run_folder_holds_no_secret(lab):
    server = lab.serve(small())
    server.worker()
    stored = b"".join(contents(server.finished().path).values())
    assert server.invite.token.encode() not in stored and b"PRIVATE KEY" not in stored


def test_a_folder_of_format_1_opens_and_resumes(lab, caplog):
    shutil.copytree(FORMAT_1, lab.root / "run")
    folder = RunFolder(lab.root / "run")
    before = list(folder.metrics)
    assert fedmix.load_model(folder.path, linear)(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    lab.train(load_experiment(folder.experiment(), {"rounds": 4}), model=linear)
    assert "Resuming after round 3." in caplog.messages
    assert list(folder.metrics)[:3] == before and rounds_in(folder) == [1, 2, 3, 4]


def test_a_folder_from_a_newer_release_is_refused(lab):
    shutil.copytree(FORMAT_1, lab.root / "run")
    (lab.root / "run" / "run.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(StorageError, match="newer fedmix"):
        RunFolder(lab.root / "run").experiment()
