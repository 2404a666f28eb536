import runpy

import pytest

from fedmix import Experiment, load_experiment
from fedmix_common.errors import InputError
from fedmix_common.experiment import parse_settings, preset_names
from fedmix_common.experiment.loading import to_toml
from fedmix_common.wire.experiment import decode_experiment, encode_experiment


def loaded(*assignments, source="demo"):
    return load_experiment(source, parse_settings(assignments))


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_survives_toml_and_the_wire(preset, tmp_path):
    experiment = load_experiment(preset)
    (tmp_path / "saved.toml").write_text(to_toml(experiment))
    assert load_experiment(tmp_path / "saved.toml").resolved() == experiment.resolved()
    assert decode_experiment(encode_experiment(experiment)).resolved() == experiment.resolved()


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["train.learning_rate=1"], "Unknown key train.learning_rate"),
        (["lr=1"], "Did you mean train.lr"),
        (["round=3"], "Did you mean rounds"),
        (["rounds"], "KEY=VALUE"),
        (["rounds=0"], "rounds = 0"),
        (["rounds=true"], "valid integer"),
        (["train.lr=nan"], "finite"),
        (["method.lam=1.5"], "method.lam = 1.5"),
        (["method.name=fedmax"], "Use fedmix, fedavg"),
        (["model.name=resnet"], "torchvision:NAME"),
        (["clients_per_round=21"], "more than partition.clients"),
        (["partition.alpha=0.1"], "only when partition.kind is dirichlet"),
        (["method.name=fedavg", "method.lam=0.3"], "method.lam applies only"),
        (["data.source=sites", "method.name=globalmix"], "other clients' records"),
        (["data.source=sites", "aggregate.rule=median", "sites.quorum=2"], "at least 3 updates"),
        (["means.epsilon=1", "means.grouping=class"], "do not depend on the data"),
        (["means.rehearse=0.1", "means.group_size=all"], "set means.group_size"),
        (["means.rehearse=0.1", "means.epsilon=1"], r"\n  means.rehearse would amplify [^;]+$"),
        (["means.rehearse=0.1", "method.name=fedavg"], r"\n  means.rehearse applies only [^;]+$"),
        (["aggregate.scaffold=true", "aggregate.clip=1"], "would undo a rule or clipping"),
    ],
)
def test_mistakes_are_named(assignments, message):
    with pytest.raises(InputError, match=message):
        loaded(*assignments)


def test_inherited_keys_that_no_longer_apply_are_dropped():
    values = loaded("method.name=fedavg", "partition.kind=iid", source="cifar100").resolved()
    assert not {"method.lam", "method.expand", "partition.classes_per_client"} & values.keys()


def test_defaults_follow_the_keys_that_they_depend_on():
    assert loaded("method.name=fedprox").method.mu == 0.1
    assert load_experiment(loaded("method.name=fedprox"), {"method.name": "fedavg"}).method.mu == 0
    assert loaded("partition.clients=5").clients_per_round == 5
    sites = loaded("data.source=sites", "partition.clients=15")
    assert (sites.clients_per_round, sites.sites.quorum) == (15, 15)
    assert loaded("data.source=files", "data.group=ward").partition.kind == "natural"
    tuned = loaded("recipe=tuned", "aggregate.momentum=0")
    assert (tuned.train.weight_decay, tuned.aggregate.momentum) == (0.001, 0)
    assert Experiment().train.weight_decay and not loaded("recipe=plain").train.weight_decay


@pytest.mark.parametrize(
    "assignments",
    [
        [],
        ["method.name=naivemix"],
        ["data.source=sites", "means.rehearse=0.1", "means.kind=groups"],
    ],
)
def test_rehearsal_brings_its_groups(assignments):
    means = loaded(*assignments).means
    assert (means.rehearse, means.group_size, means.grouping) == (0.1, 10, "class")


@pytest.mark.parametrize(
    "assignment",
    [
        *(f"data.source={source}" for source in ("files", "sites", "shakespeare")),
        *("recipe=plain", "means.rehearse=0", "means.epsilon=4", "means.group_size=all"),
        *("method.name=fedavg", "method.lam=0", "method.layer=relu1", "method.expand=loss"),
    ],
)
def test_the_recipe_keeps_one_mean_a_client(assignment):
    for experiment in loaded(assignment), load_experiment(loaded(), parse_settings([assignment])):
        means = experiment.means
        assert (means.rehearse, means.group_size, means.grouping) == (0, "all", "random")


@pytest.mark.parametrize(
    ("assignments", "kind", "weight"),
    [
        ([], "centres", 0.04),
        (["means.group_size=all", "means.epsilon=2"], "centres", 0.04),
        *(([key], "centres", 0) for key in ("recipe=plain", "means.rehearse=0.1")),
        *(([key], "centres", 0) for key in ("data.task=regression", "method.expand=loss")),
        *(([key], "groups", 0) for key in ("means.group_size=20", "means.noise=0.1")),
        *(([key], "groups", 0) for key in ("method.layer=relu1", "means.source=own")),
    ],
)
def test_own_data_gets_centres_unless_a_key_needs_groups(assignments, kind, weight):
    means = loaded("data.source=sites", *assignments).means
    assert (means.kind, means.rehearse_centres) == (kind, weight)


def test_fedavg_shares_no_means():
    assert not loaded("data.source=sites", "method.name=fedavg").shares_means


@pytest.mark.parametrize("preset", preset_names())
@pytest.mark.parametrize(
    "more", [[], ["recipe=tuned"], ["data.source=sites"], ["aggregate.optimiser=adam"]]
)
def test_setting_a_key_to_its_value_changes_nothing(preset, more):
    experiment = loaded(*more, source=preset)
    for key, value in experiment.resolved().items():
        wanted = experiment.resolved()
        if key == "rounds":  # whoever sets it gets them all
            wanted.pop("stopping.patience", None)
        assert load_experiment(experiment, {key: value}).resolved() == wanted, key


@pytest.mark.parametrize("source", ["files", "sites"])
def test_own_data_has_the_same_defaults_with_and_without_a_file(source, tmp_path):
    (tmp_path / "mine.toml").write_text(f'data.source = "{source}"')
    with_file = load_experiment(tmp_path / "mine.toml").resolved()
    assert loaded(f"data.source={source}").resolved() == with_file
    assert load_experiment(loaded(), {"data.source": source}).resolved() == with_file
    assert loaded(f"data.source={source}", "train.lr=0.05").train.lr == 0.05


def test_text_values_stay_text():
    assert loaded("data.source=files", "data.label=2024").data.label == "2024"


def test_paths_in_a_file_are_relative_to_that_file(tmp_path):
    text = '[data]\r\nsource = "files"\r\npath = "rows.csv"\r\n[model]\r\nname = "net.py:make"\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode("utf-8-sig"))
    experiment = load_experiment(tmp_path / "mine.toml")
    assert experiment.data.path == str(tmp_path / "rows.csv")
    assert experiment.model.name == f"{tmp_path / 'net.py'}:make"
    assert str(tmp_path) not in encode_experiment(experiment)


def test_an_empty_file_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "lost.toml").touch()
    with pytest.raises(InputError, match="is empty"):
        load_experiment(tmp_path / "lost.toml")


def test_an_unknown_preset_suggests_one():
    with pytest.raises(InputError, match="Did you mean cifar10"):
        load_experiment("cifar-10")


def test_the_configuration_page_matches_the_schema(pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "scripts" / "configuration_page.py")
    page = (pytestconfig.rootpath / "docs" / "configuration.md").read_text()
    assert page == capsys.readouterr().out, "run `make docs`"
