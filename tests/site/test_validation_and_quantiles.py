"""The records that choose the best round, and the quantiles that a table model is built on."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from fedmix.inspection import inspect_benchmark, inspect_site
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.data.quantiles import LEVELS
from fedmix_common.data.windows import WINDOW
from fedmix_common.errors import RefusedError
from support.own_data import on_one_machine, prepared, sites_experiment, write_columns
from support.public_sets import prose, windows, write_leaf

TABLE = {"model.name": "table"}


def patients(path, count, seed=0, rare=0, shift=0):
    random = np.random.default_rng(seed)
    return write_columns(
        path,
        city=random.choice(["Oslo", "Bern"], count),
        dose=random.lognormal(shift, 0.5, count).round(4),
        label=["rabies"] * rare + [*random.choice(["ill", "well"], count - rare)],
    )


def rows(subset):
    return set(subset.rows.tolist())


@pytest.mark.parametrize(
    ("count", "share", "expected"),
    [(60, 0.15, 0), (150, 0.15, 20), (150, 0, 0), (30, 0.5, 10), (9000, 0.15, 1000)],
)
def test_a_site_validates_on_a_multiple_of_its_floor(tmp_path, count, share, expected):
    site, _ = prepared(patients(tmp_path / "site.csv", count), {"stopping.holdout": share})
    assert len(site.validation) == expected
    assert len(rows(site.train) | rows(site.validation) | rows(site.test)) == count
    assert len(site.train) + expected == site.describe().records


def test_validation_follows_neither_the_seed_nor_guesses_at_classes(tmp_path):
    path = patients(tmp_path / "site.csv", 150, rare=9)
    plain, _ = prepared(path, {"stopping.holdout": 0.4})
    guess = {"stopping.holdout": 0.4, "seed": 7, "data.classes": ["ill", "well", "rabies"]}
    guessed, _ = prepared(path, guess)
    assert rows(plain.validation) == rows(guessed.validation) and min(rows(plain.validation)) >= 9
    assert len(plain.train) == len(guessed.train)
    assert rows(prepared(path, {"stopping.holdout": 0.2})[0].validation) < rows(plain.validation)


def test_hidden_means_cover_the_same_records_whatever_is_validated_on(tmp_path):
    def groups(share):
        settings = {"stopping.holdout": share, "means.group_size": 10}
        site, _ = prepared(tmp_path / "site.csv", settings, SitePolicy(allow_hidden_means=True))
        return [site.grouped.rows[group].tolist() for group in site.hidden_groups()]

    patients(tmp_path / "site.csv", 150)
    assert len(groups(0)) == 12 and groups(0) == groups(0.1) == groups(0.2)


def test_no_validation_window_overlaps_a_trained_one(tmp_path):
    write_leaf(tmp_path / "text.json", {"author": windows(prose(1080, 0))})
    settings = {"stopping.holdout": 0.2, "model.name": "lstm"}
    site, _ = prepared(tmp_path / "text.json", settings)
    assert min(rows(site.validation)) - max(rows(site.train)) == WINDOW
    one = on_one_machine(tmp_path / "text.json", settings | {"partition.clients": 1})[1]
    assert min(rows(one.validation)) - max(rows(one.clients["client-0"])) == WINDOW


@pytest.mark.parametrize(("count", "expected"), [(500, 60), (20_000, 2000)])
def test_a_benchmark_validates_on_a_share_of_each_client(tmp_path, count, expected):
    path = patients(tmp_path / "all.csv", count)
    plain, watched = (on_one_machine(path, {"stopping.holdout": s})[1] for s in (0, 0.15))
    assert (len(plain.validation), len(watched.validation)) == (0, expected)
    for name, before in plain.clients.items():
        assert rows(before) - rows(watched.validation) == rows(watched.clients[name])
    assert plain.fingerprint != watched.fingerprint and rows(plain.test) == rows(watched.test)


def test_sites_agree_on_quantiles_close_to_the_pooled_ones(tmp_path):
    paths = patients(tmp_path / "a.csv", 3000), patients(tmp_path / "b.csv", 800, 1, shift=0.4)
    sites = [prepared(path, TABLE)[0] for path in paths]
    schema = agree({str(n): s.describe() for n, s in enumerate(sites)}, sites_experiment(TABLE))
    doses = torch.cat([site.grouped.take(slice(None)).x[:, 2] for site in sites]).numpy()
    assert schema.records == len(doses) and schema.quantiles[:2] == ((), ())
    below = [(doses <= value).mean() for value in schema.quantiles[2]]
    np.testing.assert_allclose(below, LEVELS, atol=0.012)


def test_bins_rest_on_the_floor_and_hide_an_extreme_value(tmp_path):
    doses = [9e6] * 3 + [n % 50 + 0.123456 for n in range(147)]
    few = [7 if n < 9 else "" for n in range(150)]
    path = write_columns(tmp_path / "site.csv", dose=doses, few=few, label=["a", "b"] * 75)
    dose, few = prepared(path, TABLE)[0].describe().bins
    assert len(dose) == 12 and max(dose) < 100 and few == ()
    assert dose == tuple(round(mean, 1) for mean in dose)
    shown = "\n".join(inspect_site(path, SitePolicy(), sites_experiment(TABLE), tmp_path))
    assert f"'dose': {dose[0]:g}, {dose[1]:g}" in shown


@pytest.mark.parametrize(
    ("width", "settings", "told"),
    [
        (256, TABLE, 256),
        (257, TABLE, 0),
        (3, {"model.name": "mlp"}, 0),
        (3, TABLE | {"means.epsilon": 5, "data.bounds": [0, 1], "data.classes": [0, 1]}, 0),
    ],
)
def test_bins_leave_only_where_they_are_used_and_allowed(tmp_path, width, settings, told):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((60, width)), y=[0, 1] * 30)
    site, schema = prepared(tmp_path / "a.npz", settings)
    assert len(site.describe().bins) == sum(map(bool, schema.quantiles)) == told


def test_an_earlier_description_without_bins_stands_and_counts_as_normal(tmp_path):
    path = patients(tmp_path / "site.csv", 500)
    first = prepared(path, {"model.name": "mlp"})[0].describe()
    site, schema = prepared(path, TABLE)
    mean, std = first.columns[1].scale
    assert site.describe() == first
    assert schema.quantiles[2][12:37:12] == pytest.approx(
        [mean - 0.6745 * std, mean, mean + 0.6745 * std], abs=0.01
    )


@pytest.mark.parametrize("bins", [[[1.0]], [[], [2.0, 1.0]], [[], [0.0] * 65], [[], [1e99]]])
def test_a_coordinator_refuses_malformed_bins(tmp_path, bins):
    told = prepared(patients(tmp_path / "site.csv", 50), TABLE)[0].describe().model_dump()
    with pytest.raises(ValidationError):
        SiteDescription.model_validate(told | {"bins": bins})


@pytest.mark.parametrize(
    "changes",
    [
        {"quantiles": ((), (), (1.0, 2.0))},
        {"quantiles": ((), (), tuple(-LEVELS))},
        {"quantiles": (tuple(LEVELS), (), ())},
        {"quantiles": ((),)},
        {"records": 0},
        {"target": (0.0, 1.0), "classes": ()},
    ],
)
def test_a_site_refuses_a_malformed_schema(tmp_path, changes):
    site = Site(patients(tmp_path / "site.csv", 50), SitePolicy(), sites_experiment(TABLE))
    schema = agree({"site": site.describe()}, sites_experiment(TABLE))
    with pytest.raises(RefusedError, match="data schema"):
        site.prepare(schema.model_copy(update=changes))


def test_on_one_machine_the_quantiles_are_exact(tmp_path):
    settings = TABLE | {"stopping.holdout": 0, "data.categories": {"city": ["Bern", "Oslo", "Rom"]}}
    experiment, benchmark = on_one_machine(patients(tmp_path / "all.csv", 300), settings)
    doses = torch.cat([each.take(slice(None)).x[:, 3] for each in benchmark.clients.values()])
    assert benchmark.schema.records == len(doses) == 240
    np.testing.assert_allclose(benchmark.schema.quantiles[3], np.quantile(doses, LEVELS), 1e-6)
    assert f"  'dose': {doses.min():.6g}, " in "\n".join(inspect_benchmark(experiment, tmp_path))


def test_an_owner_is_told_what_the_score_leaves_out(tmp_path, caplog):
    (tmp_path / "site").mkdir()
    patients(tmp_path / "site" / "train.csv", 100)
    patients(tmp_path / "site" / "test.csv", 30, seed=1, rare=3)
    assert len(prepared(tmp_path / "site")[0].test) == 27
    assert "3 of 'rabies'" in caplog.text and "not scored" not in caplog.text
    prepared(patients(tmp_path / "small.csv", 40, seed=2), {"data.classes": ["ill", "well"]})
    assert "This site is not scored" in caplog.text


def test_a_class_without_a_test_record_gets_a_warning(tmp_path, caplog):
    on_one_machine(patients(tmp_path / "all.csv", 100, rare=10))
    assert "No test record" not in caplog.text
    on_one_machine(patients(tmp_path / "rare.csv", 100, rare=2))
    assert "No test record is of class 'rabies'" in caplog.text
