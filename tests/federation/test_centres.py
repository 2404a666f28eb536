"""Class centres in whole runs."""

import numpy as np
import pytest
import torch

from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import RefusedError
from support.federation import model_hash, small
from support.sites import join_all, sites_experiment, three_sites, write_site

ADVICE = "--set means.rehearse=0.1"


@pytest.fixture
def data(lab):
    return three_sites(lab.root)


def run(lab, data, settings=None, name="run", **options):
    server = lab.serve(
        sites_experiment({"rounds": 1, "partition.clients": len(data)} | (settings or {})), name
    )
    for site in join_all(server, data, **options):
        site.result()
    return server.finished()


def in_stored_units(x, schema):
    return x * torch.tensor(schema.std) + torch.tensor(schema.mean)


def test_the_pool_has_each_class_centre_and_rehearsal_is_suggested_and_works(lab, data, caplog):
    folder = run(lab, data, {"model.name": "mlp"})
    pool = folder.pool()
    assert in_stored_units(pool["x"], folder.schema()).argmax(1).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(pool["shares"], [1 / 6, 1 / 3, 1 / 3, 1 / 6], atol=0.05)
    assert ADVICE in caplog.text and "--allow-rehearsal" in caplog.text

    caplog.clear()
    settings, policy = (
        {"model.name": "mlp", "means.rehearse": 0.1},
        SitePolicy(allow_rehearsal=True),
    )
    pool = run(lab, data, settings, "rehearsed", policy=policy).pool()
    np.testing.assert_allclose(in_stored_units(pool["x"], folder.schema()), 4 * np.eye(4), atol=0.5)
    assert float((pool["spread"] * torch.tensor(folder.schema().std)).std()) == pytest.approx(
        1, 0.3
    )
    assert ADVICE not in caplog.text


def test_rehearsal_is_not_suggested_where_every_site_has_every_class(lab, caplog):
    data = {name: write_site(lab.root / f"{name}.npz", [0, 1], ord(name)) for name in "abc"}
    assert run(lab, data, {"model.name": "mlp"}).pool() and ADVICE not in caplog.text


def test_fedavg_asks_for_no_means(lab, data):
    assert run(lab, data, {"method.name": "fedavg"}).pool() is None
    assert run(lab, data, {"means.kind": "groups"}, "later", policy=SitePolicy(min_sites=1))


def test_a_site_refuses_groups_unless_it_accepts_that_its_values_are_seen(lab, data):
    server = lab.serve(sites_experiment({"means.group_size": 20}))
    with pytest.raises(RefusedError, match=r"own means.*--min-sites 1"):
        server.worker(name="north", data=data["north"]).result()


def test_a_resumed_run_keeps_its_centres_when_a_site_is_gone(lab, data):
    data["south"] = write_site(lab.root / "south.npz", [0, 3], seed=7)
    pool = run(lab, data).pool()
    del data["south"]
    settings = {"rounds": 2, "partition.clients": 4, "sites": {"quorum": 3, "deadline": 0.5}}
    folder = run(lab, data, settings)
    assert folder.metrics.count() == 2
    torch.testing.assert_close(folder.pool(), pool, atol=0, rtol=0)


@pytest.mark.parametrize("rehearse", [0.0, 0.1])
def test_a_benchmark_with_centres_does_not_depend_on_its_workers(lab, rehearse):
    settings = {"recipe": "tuned", "means.kind": "centres", "means.rehearse": rehearse}
    one, two = (lab.train(small(settings), str(count), count) for count in (1, 2))
    without = lab.train(small(settings | {"means.cutoff": 1000}), "without")
    assert model_hash(one.path) == model_hash(two.path) != model_hash(without.path)
