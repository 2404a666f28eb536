import csv
import io

import pytest

from fedmix.sweep import snapshot
from fedmix.sweep.schedule import pending_cells
from fedmix.sweep.spec import Row, Sweep, load_sweep
from fedmix.sweep.table import Table
from fedmix_common.errors import ConflictError, WorkerError
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder

FILE = """
    methods = ["fedavg", "fedmix"]
    seeds = [0, 1, 2]
    target = 0.5
    last_rounds = 2
    set.rounds = 3
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "sweep.toml").write_text(FILE)
    return tmp_path / "sweep.toml"


def record(out, cell, accuracies, state="finished", personal=None):
    folder = RunFolder(out / cell.name)
    with folder.opened(cell.experiment, ""):
        for number, accuracy in enumerate(accuracies, 1):
            folder.metrics.append(
                RoundMetrics(
                    round=number,
                    accuracy=accuracy,
                    personal_accuracy=personal,
                    loss=1,
                    seconds=2,
                    clients=1,
                    participants=[],
                    workers=[],
                )
            )
        folder.update(state=state)
    return folder


@pytest.fixture
def part_finished(path, tmp_path):
    sweep = load_sweep(path)
    fedavg, fedmix = (row.cells for row in sweep.rows)
    record(tmp_path, fedavg[0], [0.5, 0.6, 0.8])
    record(tmp_path, fedavg[1], [0.1, None, 0.5])
    record(tmp_path, fedavg[2], [0.1, 0.2, 0.4])
    record(tmp_path, fedmix[0], [0.9], "diverged")
    record(tmp_path, fedmix[1], [0.9, 0.9], "unfinished")
    return sweep


def test_figures_rest_on_finished_runs_and_the_others_are_marked(part_finished, tmp_path):
    table = Table(part_finished, tmp_path)
    notes = "diverged: seed 0 after round 1; unfinished: seed 1 after round 2; not started: seed 2"
    rows = [
        [text.strip() for text in row.split("|")[1:-1]] for row in table.markdown().splitlines()
    ]
    assert rows[2:] == [
        ["fedavg", "50.0 ± 20.0", "3", "2 ± 1 (2 of 3)", "4.0 ± 2.8 (2 of 3)", ""],
        ["fedmix", "-", "0 of 3", "-", "-", notes],
    ]
    assert table.text().split() == " ".join(rows[0] + rows[2] + rows[3]).split()
    assert table.csv().splitlines() == [
        "method,accuracy,accuracy_sd,seeds,finished,"
        "reached_target,rounds_to_target,seconds_to_target,notes",
        "fedavg,0.5,0.2,3,3,2,2.0,4.0,",
        f"fedmix,,,3,0,0,,,{notes}",
    ]


def test_personal_accuracy_has_a_column_if_any_run_has_it(path, tmp_path):
    sweep = load_sweep(path)
    for cell, personal in zip(sweep.rows[0].cells, [0.7, 0.8, 0.9], strict=True):
        record(tmp_path, cell, [0.1] * 3, personal=personal)
    table = Table(sweep, tmp_path)
    column = [line.split("|")[3].strip() for line in table.markdown().splitlines()]
    assert [column[0], *column[2:]] == ["Personal accuracy (%)", "80.0 ± 10.0", "-"]
    rows = csv.DictReader(io.StringIO(table.csv()))
    figures = [(row["personal_accuracy"], row["personal_accuracy_sd"]) for row in rows]
    assert figures == [("0.8", "0.1"), ("", "")]


def test_only_unsettled_cells_run_again(part_finished, path, tmp_path):
    names = [cell.name for cell in pending_cells(part_finished, tmp_path)]
    assert names == ["fedmix/seed-1", "fedmix/seed-2"]
    assert len(pending_cells(load_sweep(path, {"rounds": 4}), tmp_path)) == 5


def test_another_experiments_results_are_never_shown(part_finished, path, tmp_path):
    with pytest.raises(ConflictError, match=r"train\.epochs was 2 and is now 5"):
        Table(load_sweep(path, {"train.epochs": 5}), tmp_path)


def test_a_divergence_before_the_first_round_holds_only_for_its_own_experiment(path, tmp_path):
    sweep = load_sweep(path)
    record(tmp_path, sweep.cells[0], [], "diverged")
    assert len(pending_cells(sweep, tmp_path)) == 5
    assert len(pending_cells(load_sweep(path, {"train.lr": 0.001}), tmp_path)) == 6


def test_an_edited_method_is_refused_unless_it_has_no_results(path, tmp_path):
    (tmp_path / "mine.py").write_text("first")
    sweep = load_sweep(path, {"methods": ["mine.py:Mine"], "seeds": [0]})
    record(tmp_path, sweep.cells[0], [], "diverged")
    assert not pending_cells(sweep, tmp_path)
    (tmp_path / "mine.py").write_text("second")
    assert pending_cells(sweep, tmp_path) == sweep.cells
    record(tmp_path, sweep.cells[0], [0.1, 0.2, 0.3])
    (tmp_path / "mine.py").write_text("third")
    with pytest.raises(ConflictError, match=r"mine\.py:Mine has changed"):
        pending_cells(sweep, tmp_path)


def test_a_damaged_folder_fails_its_own_cell(part_finished, tmp_path):
    (tmp_path / "fedavg/seed-2/run.json").write_text("{")
    table = Table(part_finished, tmp_path)
    assert "60.0 ± 14.1" in table.text()
    with pytest.raises(WorkerError, match=r"fedavg/seed-2: .* is damaged"):
        table.raise_failures()


def test_a_users_text_stays_text(path, tmp_path):
    cells = load_sweep(path).rows[0].cells
    table = Table(Sweep([Row("fedavg", {"data.label": "=A1|<b>\n_x_"}, cells)], None, 1), tmp_path)
    assert next(csv.DictReader(io.StringIO(table.csv())))["data.label"] == "'=A1|<b>\n_x_"
    assert r"| =A1\|\<b\> \_x\_ |" in table.markdown()


def test_a_snapshot_replaces_a_folder_whole(tmp_path):
    files = {"run.json": "a", "checkpoints/round-2": "b", "metrics.jsonl": "c", "notes/mine": "d"}
    transient = {".lock": "", "checkpoints/.round-3.partial": ""}
    for folder, contents in {"node": files | transient, "home": {"checkpoints/old": ""}}.items():
        for name, text in contents.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
    copy, home = snapshot.take(tmp_path / "node"), tmp_path / "home"
    snapshot.restore(copy, home)
    assert {
        str(p.relative_to(home)): p.read_text() for p in home.rglob("*") if p.is_file()
    } == files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "node"]
    assert snapshot.has_checkpoint(copy)
    assert not snapshot.has_checkpoint(snapshot.take(tmp_path / "absent"))
