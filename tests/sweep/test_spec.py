from pathlib import Path

import pytest

from fedmix.sweep.spec import load_sweep
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.models import build_model

PAPER = Path(__file__).parents[2] / "examples" / "paper"


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None):
        (tmp_path / "sweep.toml").write_text(text, encoding="utf-8")
        return load_sweep(tmp_path / "sweep.toml", overrides)

    return load


def test_cells_are_methods_by_settings_by_seeds_and_a_baseline_runs_once(load):
    sweep = load("""
        methods = ["fedavg", "fedmix"]
        seeds = [3, 4]
        grid.means.group_size = [5, "all"]
    """)
    names = ["fedavg", "fedmix/means.group_size=5", "fedmix/means.group_size=all"]
    assert [cell.name for cell in sweep.cells] == [f"{n}/seed-{s}" for s in (3, 4) for n in names]
    experiment = sweep.cells[4].experiment
    assert (experiment.method.name, experiment.means.group_size, experiment.seed) == (
        "fedmix",
        5,
        4,
    )


def test_a_users_method_goes_by_its_class_and_alone_takes_options(load, tmp_path):
    sweep = load("""
        methods = ["fedmix", "own/mine.py:Mine"]
        set.method.lam = 0.2
        grid.method.options.tau = [1, 2]
    """)
    names = ["fedmix", "Mine/method.options.tau=1", "Mine/method.options.tau=2"]
    assert [cell.name for cell in sweep.cells] == [f"{name}/seed-0" for name in names]
    ours, _, mine = (cell.experiment for cell in sweep.cells)
    assert (ours.method.lam, ours.method.options) == (0.2, {})
    assert (mine.method.name, mine.method.options) == (f"{tmp_path}/own/mine.py:Mine", {"tau": 2})
    assert "method.lam" not in mine.resolved()


def test_a_table_of_methods_takes_users_own(load, tmp_path):
    sweep = load("""
        set.method.options = { tau = 1, rho = 2 }
        [methods]
        "mine.py:Mine" = {}
        sharp = { method.name = "mine.py:Mine", method.options.tau = 3 }
    """)
    assert {cell.experiment.method.name for cell in sweep.cells} == {f"{tmp_path}/mine.py:Mine"}
    assert {row.method: row.cells[0].experiment.method.options for row in sweep.rows} == {
        "Mine": {"tau": 1, "rho": 2},
        "sharp": {"tau": 3, "rho": 2},
    }


@pytest.mark.parametrize(
    ("methods", "remedy"),
    [('["a.py:Mine", "b.py:Mine"]', "Name their rows"), ('["mine.py"]', "must name the class")],
)
def test_a_users_method_needs_a_class_name_of_its_own(load, methods, remedy):
    with pytest.raises(InputError, match=remedy):
        load(f"methods = {methods}")


def test_each_setting_meets_the_whole_grid(load):
    sweep = load("""
        methods = ["fedavg"]
        grid."train.epochs" = [1, 3]
        settings = [{ partition.clients = 8, clients_per_round = 2 }, {}]
    """)
    found = [(c.experiment.clients_per_round, c.experiment.train.epochs) for c in sweep.cells]
    assert found == [(2, 1), (2, 3), (10, 1), (10, 3)]


def test_later_layers_win(load):
    text = """
        experiment = "cifar10"
        set = { method.lam = 0.2, rounds = 7 }
        settings = [{}, { method.lam = 0.3 }]
        methods = { fedavg = {}, fedmix = {}, naivemix = { method.lam = 0.4 } }
    """
    lams = [cell.experiment.resolved().get("method.lam") for cell in load(text).cells]
    assert lams == [None, 0.2, 0.4, 0.3]
    sweep = load(text, {"method.lam": 0.5, "seeds": [9], "target": 0.5})
    assert [c.experiment.resolved().get("method.lam") for c in sweep.cells] == [None, 0.5, 0.5]
    assert {(c.experiment.seed, c.experiment.rounds) for c in sweep.cells} == {(9, 7)}
    assert sweep.target == 0.5


def test_paths_are_relative_to_the_file_and_never_leave_the_sweeps_folder(load, tmp_path):
    (tmp_path / "base.toml").write_text('data.source = "mnist"')
    sweep = load("""
        experiment = "base.toml"
        methods = ["fedavg"]
        grid.data.path = ["../a", "..:a"]
    """)
    assert sweep.cells[0].experiment.data.path == str(tmp_path.parent / "a")
    assert [len(Path(cell.name).parts) for cell in sweep.cells] == [3, 3]
    assert sweep.cells[0].name != sweep.cells[1].name


def test_a_file_from_windows_reads_the_same(load):
    assert load('\ufeffmethods = ["fedavg"]\r\n') == load('methods = ["fedavg"]')


AVG = 'methods = ["fedavg"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "methods: Field required"),
        (AVG + "rounds = 3", r"rounds: .* go under \[set\]"),
        (AVG + "target = 70", "target: .* less than or equal to 1"),
        (AVG + "seeds = [1, 1]", "a seed twice"),
        (AVG + "set.seed = 1", "List its values in `seeds`"),
        (AVG + 'grid.method.name = ["fedmix"]', "List its values in `methods`"),
        (AVG + "grid.rounds = 3", "takes a list"),
        (AVG + "grid.rounds = [1]\nsettings = [{ rounds = 2 }]", "in both"),
        (AVG + "grid.train.lrr = [0.1]", "Did you mean train.lr"),
        (AVG + "grid.train.lr = [0.1, -1]", "cell fedavg/train.lr=-1"),
        (AVG + 'set.data.source = "sites"', "needs `fedmix server`"),
        (AVG + f"seeds = {list(range(200))}\ngrid.rounds = {list(range(200))}", "40,000 cells"),
        ('methods = ["fedmax"]', "cell fedmax"),
        ("methods.fedavg.method.lam = 0.1", "method.lam applies only when"),
        ('methods."../up".method.name = "fedavg"', "names a folder"),
        ("methods = { fedavg = {}, FedAvg = {} }", "only in case"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize("path", sorted(PAPER.glob("*.toml")), ids=lambda path: path.stem)
def test_an_example_is_valid_and_no_two_of_its_cells_are_alike(path):
    cells = load_sweep(path).cells
    assert len({repr(cell.experiment) for cell in cells}) == len(cells) > 1


def test_the_hidden_state_example_names_layers_of_its_model():
    schema = DataSchema(kind="image", input_shape=(3, 32, 32), classes=tuple("0123456789"))
    rows = load_sweep(PAPER / "hidden-states.toml").rows
    experiments = {row.setting.get("method.layer"): row.cells[0].experiment for row in rows}
    assert len(experiments) == 3
    for experiment in experiments.values():
        build_model(experiment, schema, None)  # refuses a layer that it lacks
