"""Whole runs of sites under a budget."""

import json
import re

import numpy as np
import pytest

import fedmix
from fedmix.report import try_report
from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment import load_experiment
from fedmix_common.storage import state_dir
from support.federation import eventually
from support.own_data import write_columns
from support.sites import join_all, write_site

pytestmark = pytest.mark.usefixtures("known_secret")


def experiment(settings=None):
    keys = {"data.source": "sites", "partition.clients": 3, "rounds": 6}
    return load_experiment("demo", keys | (settings or {}))


def arrays(folder):
    names = ("north", "east", "west")
    return {n: write_site(folder / f"{n}.npz", [0, 1, 2], i, 900) for i, n in enumerate(names)}


def tables(folder, label):
    sites = {}
    for seed, name in enumerate(("north", "east", "west")):
        rng, count = np.random.default_rng(seed), 2500
        age, city = rng.normal(50, 10, count), rng.choice(["Oslo", "Bern"], count).astype(object)
        city[0] = "Atlantis"
        sites[name] = write_columns(
            folder / f"{name}.csv",
            age=age.round(2),
            income=rng.lognormal(10, 0.5, count).round(),
            city=city,
            note=["seen"] + [""] * (count - 1),
            label=label(age + rng.normal(0, 2, count)),
        )
    return sites


def finish(lab, experiment, data, name="run", **options):
    server = lab.serve(experiment, name)
    sites = join_all(server, data, **options)
    folder = server.finished()
    for site in sites:
        site.result()
    return folder


def audited(event):
    lines = map(json.loads, (state_dir() / "audit.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def test_a_table_with_a_rare_class_needs_only_the_budget(lab, caplog):
    data = tables(lab.root, lambda age: np.where(age > 65, "ill", "well"))
    folder = finish(lab, experiment({"privacy.epsilon": 4, "rounds": 20}), data)
    schema, rounds = folder.schema(), list(folder.metrics)
    assert [(c.name, c.categories) for c in schema.columns] == [
        *(("age", None), ("income", None), ("city", ("Bern", "Oslo")))
    ]
    assert schema.mean[0] == pytest.approx(50, abs=1.5)
    assert schema.std[0] == pytest.approx(10, rel=0.2)
    assert schema.quantiles[1][24] == pytest.approx(np.exp(10), rel=0.1)
    assert [each.round for each in rounds if each.is_scored] == [6, 13, 20]
    assert {each.loss for each in rounds} == {None}
    assert folder.info().delivered_round == 20
    assert rounds[-1].auc > 0.85
    assert rounds[-1].positive == "ill"
    assert 0 < rounds[-1].threshold <= 0.5
    assert len(list(fedmix.predict(folder.path, data["west"]))) == 2500
    assert "Atlantis" not in (folder.path / "run.json").read_text()
    assert [3.5 < line["epsilon"] <= 4 for line in audited("spent")] == [True] * 3
    assert len(re.findall(r"has spent epsilon 3\.\d+ of 4, at delta 1e-05", caplog.text)) == 3
    charged = [line["what"] for line in audited("charged")]
    assert {what: charged.count(what) // 3 for what in charged} == {
        **{"record count": 1, "names": 1, "histograms": 3, "updates": 20, "scores": 3}
    }


def test_a_label_that_is_a_number_is_scaled_under_the_budget(lab):
    data = tables(lab.root, lambda age: (1000 * age).round(1))
    keys = {"privacy.epsilon": 4, "data.task": "regression", "method.name": "fedmix"}
    folder = finish(lab, experiment(keys), data)
    assert folder.schema().target == pytest.approx((50_000, 10_200), rel=0.2)
    assert folder.delivered_metrics().guessing_rmse == pytest.approx(10_200, rel=0.3)
    assert folder.pool()["x"].shape == (1, 4)


def test_pixels_are_scaled_by_one_histogram(lab):
    data = {}
    for seed, name in enumerate(("north", "east", "west")):
        rng, data[name] = np.random.default_rng(seed), lab.root / f"{name}.npz"
        x = rng.normal(70, 20, (600, 12, 12)).clip(0, 255).astype(np.uint8)
        np.savez(data[name], x=x, y=rng.integers(0, 2, 600))
    schema = finish(lab, experiment({"privacy.epsilon": 4, "rounds": 1}), data).schema()
    assert (*schema.mean, *schema.std) == pytest.approx((70, 20), abs=4)
    assert [line["what"] for line in audited("charged")].count("histograms") == 3


def test_a_run_takes_on_a_sites_budget_and_resumes_with_it(lab):
    data, server = arrays(lab.root), lab.serve(experiment())
    server.worker(name="north", data=data["north"], policy=SitePolicy(epsilon=2))
    server.worker(name="east", data=data["east"], policy=SitePolicy(epsilon=4))
    server.worker(name="west", data=data["west"])
    folder = server.finished()
    assert folder.experiment().privacy.epsilon == 4
    eventually(lambda: len(audited("spent")) == 3)
    assert sorted(line["budget"] for line in audited("spent")) == [2, 4, 4]
    assert all(line["epsilon"] <= line["budget"] for line in audited("spent"))
    assert lab.serve(experiment()).finished().metrics.count() == 6
    try_report(folder)
    assert "privacy.epsilon" in (folder.path / "report.html").read_text()


def test_an_experiment_that_no_budget_can_cover_ends_with_the_way_out(lab):
    server = lab.serve(experiment({"train.logit_adjust": True}))
    join_all(server, arrays(lab.root), policy=SitePolicy(epsilon=2))
    with pytest.raises(InputError, match=r"(?s)budget of 'east'.*logit_adjust: set it to false"):
        server.finished()
    assert not (state_dir() / "ledger").exists()


@pytest.mark.slow
def test_a_second_run_needs_a_higher_total(lab):
    data, private = arrays(lab.root), experiment({"privacy.epsilon": 2})
    finish(lab, private, data)
    server = lab.serve(experiment({"privacy.epsilon": 8}), "looser")
    for site in join_all(server, data):
        with pytest.raises(RefusedError, match=r"epsilon 2, delta 1e-05\) has too little left"):
            site.result()
    server.running.stop()
    higher = experiment({"privacy.epsilon": 4})
    finish(lab, higher, data, "higher", policy=SitePolicy(epsilon=4))
    assert all(3.5 < line["epsilon"] <= 4 for line in audited("spent")[-3:])
