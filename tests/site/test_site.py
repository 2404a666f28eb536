"""A site, facing the experiments and schemas that a coordinator could send."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedmix.inspection import inspect_site
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.secret import site_secret
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.storage import state_dir
from support.one_site import (
    DECLARED,
    experiment,
    join,
    members,
    rows,
    same,
    stored,
    traceable,
    write,
)

pytestmark = pytest.mark.usefixtures("known_secret")


@pytest.mark.parametrize("grouping", ["random", "class"])
@pytest.mark.parametrize("size", [1, 10, 25, "all"])
def test_groups_stay_above_the_floor_and_leave_out_only_unnamed_classes(tmp_path, grouping, size):
    path = traceable(tmp_path / "site.npz", [0] * 61 + [1] * 11 + [2] * 2)
    site, means, schema = join(path, {"means.group_size": size, "means.grouping": grouping})
    groups = members(means, schema)
    assert min(map(len, groups)) >= 10
    assert sum(map(len, groups)) == len(set.union(*groups))
    assert set.union(*groups) == set(site.grouped.rows.tolist()) - {72, 73}
    np.testing.assert_allclose(means.y.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize("count", [1, 9])
def test_a_tiny_site_tells_nothing_and_still_trains(tmp_path, count):
    path = write(tmp_path / "site.csv", rows(count))
    site, means, _ = join(path, {"data.classes": ["ill", "well"]})
    assert (len(site.train), len(site.test), len(means)) == (count, 0, 0)
    assert site.describe().classes == ()
    assert [(c.scale, c.categories) for c in site.describe().columns] == [(None, ())] * 2


@pytest.mark.parametrize("count", [3, 12])
def test_a_site_with_only_rare_categories_trains(tmp_path, count):
    path = write(tmp_path / "site.csv", [f"{'abc'[n % 3]},ill" for n in range(count)], "ward,label")
    settings = {"data.classes": ["ill", "well"], "data.categories": {"ward": [*"abc"]}}
    site, means, _ = join(path, settings)
    assert site.train.records.x.sum(0).tolist() == [count // 3] * 3
    assert means.x.tolist() == [[0, 0, 0]] * (count // 10)


def test_the_secret_decides_the_split_and_the_seed_does_not(table, tmp_path, monkeypatch):
    def held_out(seed):
        site = Site(table, SitePolicy(), experiment({"seed": seed}), dry=True)
        site.prepare(agree({"site": site.describe()}, experiment()))
        return site.test.rows.tolist()

    first = held_out(0)
    assert len(first) == 30 and held_out(1) == first
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert held_out(0) != first


def test_rare_names_and_extreme_values_never_leave(tmp_path):
    path = write(tmp_path / "site.csv", [*rows(150), *["9000000,Atlantis,rabies"] * 5])
    guesses = {
        "data.classes": ["ill", "well", "rabies"],
        "data.categories": {"city": ["Oslo", "Bern", "Atlantis"]},
        "means.group_size": 10,
    }
    site, means, schema = join(path, guesses)
    told = site.describe().model_dump_json()
    assert "Atlantis" not in told and "rabies" not in told
    assert site.describe().columns[0].scale[0] < 60 and stored(means, schema)[:, 0].max() < 150
    assert schema.standardise(site.train.records.x).max() == 20
    assert not means.x[:, 3].any() and not means.y[:, 2].any()


def test_guessing_at_a_rare_class_changes_no_count(tmp_path):
    path = write(tmp_path / "site.csv", [*rows(150), *["30,Oslo,rabies"] * 9])
    plain, guessed = join(path)[0], join(path, classes=("ill", "well", "rabies"))[0]
    assert (
        len(plain.train) == len(guessed.train) == plain.describe().records - len(plain.validation)
    )
    assert torch.equal(plain.test.rows, guessed.test.rows)
    assert set(plain.train.take(slice(None)).y.tolist()) == {0, 1}
    assert set(guessed.train.take(slice(None)).y.tolist()) == {0, 1, 2}


def test_a_mean_of_a_few_filled_cells_is_withheld(tmp_path):
    lines = [f"{row},{777 if n < 9 else ''}" for n, row in enumerate(rows(150))]
    site, means, _ = join(write(tmp_path / "site.csv", lines, "age,city,label,dose"))
    assert site.describe().columns[2].scale is None
    assert means.x[0, 3] == 0 and site.release().means.x[0, 3].isnan()


def test_naming_a_column_of_raw_values_as_the_label_is_refused(table):
    with pytest.raises(InputError, match="'age' looks like an identifier or a measurement"):
        Site(table, SitePolicy(), experiment({"data.label": "age"}))


def test_a_large_holdout_cannot_leave_one_record_to_train_on(table):
    assert len(join(table, {"data.holdout": 0.999})[0].grouped) == 75


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"classes": ("ill", "other")}, InputError, "classes that the run lacks: 'well'"),
        ({"label": "target"}, InputError, "label is 'label'"),
        ({"columns": (), "kind": "array"}, InputError, "holds a table"),
        ({"input_shape": (10**9,)}, RefusedError, "past a site's limits"),
        ({"std": (0.0,)}, RefusedError, "malformed"),
    ],
)
def test_a_schema_that_does_not_fit_is_refused(table, changes, error, message):
    with pytest.raises(error, match=message):
        join(table, **changes)


def test_a_late_site_with_another_column_is_told_which(table, tmp_path):
    schema = join(table)[2]
    lines = [f"{row},{n % 7}" for n, row in enumerate(rows(50, start=500))]
    late = Site(
        write(tmp_path / "late.csv", lines, "age,city,label,dose"), SitePolicy(), experiment()
    )
    with pytest.raises(InputError, match="columns that the run lacks: 'dose'"):
        late.prepare(schema)


def test_under_a_budget_only_noisy_means_leave_and_a_restart_repeats_them(table):
    settings = {**DECLARED, "data.classes": ["ill", "well"], "means.epsilon": 1.0}
    site, means, _ = join(table, settings)
    assert site.terms.budget.epsilon == 1
    assert [(c.scale, c.categories) for c in site.describe().columns] == [(None, ())] * 2
    assert abs(float(means.y.sum()) - 1) > 1e-6
    assert same(join(table, settings | {"seed": 3, "means.epsilon": 8})[1], means)


@pytest.mark.parametrize(("classes", "sigma"), [([0, 1], 0.49989), (None, 0.65)])
def test_a_coordinator_cannot_ask_for_a_budget_without_noise(tmp_path, classes, sigma):
    np.savez(tmp_path / "site.npz", x=np.zeros((100, 60, 60), np.uint8), y=[0, 1] * 50)
    settings = {"means.epsilon": 1e6, "means.delta": 0.9, "data.classes": classes}
    site, means, schema = join(tmp_path / "site.npz", settings)
    assert site.describe().scales == ()
    expected = 255 * sigma * math.sqrt(3600 + 2) / 80
    assert float(stored(means, schema).std()) == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize(
    ("settings", "policy", "error", "message"),
    [
        ({"method.layer": "1"}, {}, RefusedError, "--allow-hidden-means"),
        ({}, {"epsilon": 1}, RefusedError, "budget"),
        ({"data.bounds": [0, 1], "means.epsilon": 1}, {}, InputError, "data.categories"),
    ],
)
def test_what_cannot_be_protected_is_refused_at_once(table, settings, policy, error, message):
    with pytest.raises(error, match=message):
        Site(table, SitePolicy(**policy), experiment(settings))


def test_hidden_means_use_the_groups_of_the_release(tmp_path):
    path = traceable(tmp_path / "site.npz", [0, 1] * 30)
    plain, means, schema = join(path, {"means.group_size": 2})
    with pytest.raises(RefusedError):
        plain.hidden_groups()
    settings = {"method.layer": "1", "means.group_size": 13}
    site, _, _ = join(path, settings, SitePolicy(allow_hidden_means=True))
    groups = [set(site.grouped.rows[group].tolist()) for group in site.hidden_groups()]
    assert groups == members(means, schema)


def test_inspecting_shows_what_joining_sends_and_spends_nothing(table, tmp_path):
    settings, policy = {**DECLARED, "means.group_size": 30, "means.epsilon": 9}, SitePolicy()
    for size in (10, 30):
        list(
            inspect_site(table, policy, experiment(settings | {"means.group_size": size}), tmp_path)
        )
    site, means, schema = join(table, settings, policy)
    shown = np.loadtxt(tmp_path / "means.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(shown, torch.cat([means.y, stored(means, schema)], 1), 1e-5, 1e-4)
    assert (
        site.describe().model_validate_json((tmp_path / "description.json").read_text())
        == site.describe()
    )


def test_the_secret_is_made_once():
    (state_dir() / "site-secret").unlink()
    with ThreadPoolExecutor(8) as threads:
        (secret,) = set(threads.map(lambda _: site_secret(), range(8)))
    assert len(secret) == 32


def test_a_data_loader_is_refused_with_the_remedy():
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.eye(4), torch.arange(4))
    )
    with pytest.raises(InputError, match=r"data=loader\.dataset"):
        Site(loader, SitePolicy(), experiment())
