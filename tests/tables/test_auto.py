"""The default model for tables, stopping, and what a site learns at the end."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score

import fedmix
from fedmix_common.errors import ConflictError
from fedmix_common.experiment import load_experiment
from fedmix_common.experiment.loading import from_keys
from support.federation import model_hash
from support.sites import join_all

pytestmark = pytest.mark.usefixtures("known_secret")


def draw(records, seed, shift=0.0, task="classes"):
    """Risk is high in a middle band of the first input, which no linear model can express."""
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [rng.normal(shift, 1, records), rng.lognormal(size=records), rng.normal(size=records)]
    )
    signal = 3.0 * (np.abs(x[:, 0]) < 0.6) + np.log(x[:, 1])
    if task == "regression":
        return x, 5000 + 100 * (signal + 0.3 * rng.normal(size=records))
    offset = 5.5 if task == "rare" else 1.3
    return x, (rng.random(records) < 1 / (1 + np.exp(offset - signal))).astype(int)


def write(path, x, y):
    np.savetxt(path, np.column_stack([x, y]), "%.5g", ",", header="a,b,c,label", comments="")
    return path


def write_sites(folder, sizes, task="classes"):
    return {
        f"site-{n}": write(folder / f"{n}.csv", *draw(size, n, (n - 1) / 2, task))
        for n, size in enumerate(sizes)
    }


def federate(lab, data, settings=None, name="run"):
    keys = {"data.source": "sites", "partition.clients": len(data), **(settings or {})}
    server = lab.serve(from_keys(keys), name)
    join_all(server, data, threads=1)
    return server.finished()


def risks(folder, x):
    with torch.no_grad():
        return fedmix.load_model(folder.path)(torch.tensor(x).float()).softmax(1)[:, 1].numpy()


def test_the_default_finds_what_a_linear_model_cannot_and_stops_by_itself(lab, caplog):
    folder = federate(lab, write_sites(lab.root, [60, 900, 400]))
    rounds, (x, y) = list(folder.metrics), draw(3000, 9)
    linear = LogisticRegression().fit(*draw(1360, 8)).predict_proba(x)[:, 1]
    assert roc_auc_score(y, risks(folder, x)) > 0.82 > 0.7 > roc_auc_score(y, linear)
    best = folder.delivered_metrics()
    assert len(rounds) == best.round + 30 < 300
    assert best.validation_loss == pytest.approx(min(m.validation_loss for m in rounds), rel=2e-4)
    stored = folder.experiment()
    assert (stored.model.name, stored.method.name, stored.means.kind) == (
        "table",
        "fedmix",
        "centres",
    )
    assert sum(line.startswith("Joining ") for line in caplog.messages) == 3
    assert any("Joining paid. On this site's 12 held-out" in line for line in caplog.messages)


def test_the_delivered_model_is_that_of_the_best_round_also_after_an_extension(lab, seeded_sites):
    data, fast = write_sites(lab.root, [150, 150, 150]), {"train.lr": 0.3, "sites.compare": False}
    federate(lab, data, fast | {"rounds": 2})
    folder = federate(lab, data, fast | {"rounds": 25})
    best = folder.delivered_metrics().round
    assert folder.metrics.count() == 25 > best
    assert model_hash(folder.path) == model_hash(
        federate(lab, data, fast | {"rounds": best}, "b").path
    )


def test_a_run_that_stopped_by_itself_is_finished_and_can_go_on(lab):
    data, settings = (
        write_sites(lab.root, [150, 150, 150]),
        {"stopping.patience": 2, "train.lr": 0.3},
    )
    rounds = federate(lab, data, settings).metrics.count()
    keys = {"data.source": "sites", "partition.clients": 3}
    assert lab.serve(from_keys(keys | settings)).finished().metrics.count() == rounds < 50
    with pytest.raises(ConflictError, match=r"train\.lr was 0\.3"):
        lab.serve(from_keys(keys))
    assert (
        federate(lab, data, {"rounds": rounds + 3, "train.lr": 0.3}).metrics.count() == rounds + 3
    )


def test_the_reported_score_is_scikit_learns_on_records_that_chose_nothing(lab):
    from fedmix_client.site.policy import SitePolicy
    from fedmix_client.site.site import Site

    data = write_sites(lab.root, [300, 500, 400])
    folder = federate(lab, data, {"rounds": 6, "sites.compare": False})
    tests = []
    for path in data.values():
        site = Site(path, SitePolicy(), folder.experiment())
        site.prepare(folder.schema())
        parts = [set(part.rows.tolist()) for part in (site.train, site.validation, site.test)]
        assert all(parts) and sum(map(len, parts)) == len(set.union(*parts))
        tests.append(site.test.take(slice(None)))
    x, y = (np.concatenate([getattr(each, part) for each in tests]) for part in "xy")
    reported = folder.delivered_metrics()
    assert reported.test_records == len(y)
    assert reported.auc == pytest.approx(roc_auc_score(y, risks(folder, x)), abs=0.002)
    assert reported.average_precision == pytest.approx(
        average_precision_score(y, risks(folder, x)), abs=0.002
    )


def test_a_rare_class_is_caught_and_stays_calibrated_beside_a_site_of_positives(lab):
    data, (x, y) = write_sites(lab.root, [3000, 3000], "rare"), draw(20000, 9, -0.25, "rare")
    data["clinic"] = write(lab.root / "clinic.csv", x[y == 1][:20], np.ones(20))
    folder = federate(lab, data, {"rounds": 40, "sites.compare": False})
    assert risks(folder, x).mean() == pytest.approx(y.mean(), rel=0.2)
    predictions = fedmix.predict(folder.path, write(lab.root / "new.csv", x, y))
    flagged = np.array([each.prediction == "1" for each in predictions])
    assert y.mean() < 0.1 and flagged[y == 1].mean() > 0.6 > 0.4 > flagged[y == 0].mean()


@pytest.mark.parametrize(("model", "least", "most"), [("auto", 0.85, 1), ("linear", 0.1, 0.4)])
def test_regression_gives_values_in_the_labels_units(lab, model, least, most):
    data, (x, y) = (
        write_sites(lab.root, [300, 900, 400], "regression"),
        draw(1000, 9, 0, "regression"),
    )
    folder = federate(lab, data, {"data.task": "regression", "rounds": 30, "model.name": model})
    new = write(lab.root / "new.csv", x, y)
    r2 = r2_score(y, [float(each.prediction) for each in fedmix.predict(folder.path, new)])
    assert least < r2 < most and fedmix.evaluate(folder.path, new).r2 == pytest.approx(
        r2, abs=0.002
    )


def test_on_one_machine_the_best_round_does_not_depend_on_the_workers(lab):
    path = write(lab.root / "all.csv", *draw(600, 0))
    keys = {"data.source": "files", "data.path": str(path), "partition.clients": 4}
    hashes = set()
    for workers in (1, 3):
        server = lab.serve(from_keys(keys | {"stopping.patience": 3}), str(workers))
        for _ in range(workers):
            server.worker(benchmark_data=path)
        folder = server.finished()
        assert folder.metrics.count() == folder.delivered_metrics().round + 3
        hashes.add(model_hash(folder.path))
    assert len(hashes) == 1


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"train.epochs": 3}, {"train.steps": None, "train.epochs": 3}),
        ({"train.batch_size": 7}, {"train.fit_batches": False, "train.steps": 10}),
        ({"train.optimiser": "adamw"}, {"train.lr": 0.001}),
        ({"recipe": "plain"}, {"aggregate.momentum": 0, "aggregate.moving_average": 0}),
        ({"means.rehearse": 0.1}, {"means.fold": 1}),
        ({"method.name": "fedavg", "train.lr": 0.2}, {"train.lr": 0.2}),
    ],
)
def test_auto_leaves_alone_what_the_user_has_decided(lab, settings, wanted):
    path = write(lab.root / "all.csv", *draw(200, 0))
    keys = {"data.source": "files", "data.path": str(path), "partition.clients": 2, "rounds": 1}
    server = lab.serve(load_experiment("demo", keys | settings))
    server.worker(benchmark_data=path)
    stored = server.finished().experiment()
    assert {key: stored.value(key) for key in wanted} == wanted


@pytest.mark.parametrize("model", ["auto", "linear"])
@pytest.mark.parametrize("records", [900, 3000])
@pytest.mark.parametrize("shares", [(0.4, 0.3, 0.3), (0.9, 0.05, 0.05)])
def test_categories_count_as_much_as_numbers(lab, model, records, shares):
    rng, path = np.random.default_rng(0), lab.root / "all.csv"
    numbers, kinds = rng.normal(size=(records, 5)), rng.choice(list("abc"), (records, 30), p=shares)
    kind = (kinds[:, 0] == "a") / (kinds[:, 0] == "a").std()
    y = numbers[:, 0] + kind + 0.3 * rng.normal(size=records)
    header = ",".join([*(f"c{n}" for n in range(35)), "label"])
    rows = np.column_stack([numbers.round(3), kinds, y.round(3)])
    np.savetxt(path, rows, "%s", ",", header=header, comments="")
    keys = {"data.source": "files", "data.path": str(path), "data.task": "regression"}
    server = lab.serve(
        from_keys(keys | {"partition.clients": 2, "rounds": 40, "model.name": model})
    )
    server.worker(benchmark_data=path)
    assert server.finished().delivered_metrics().r2 > 0.85  # the number alone gives under 0.5
