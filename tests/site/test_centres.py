"""What a site adds to the sum of class centres."""

import json
import math

import numpy as np
import pytest
import torch

from fedmix.inspection import inspect_site
from fedmix_client.means.privacy import gaussian_sigma
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.audit import site_audit
from fedmix_common.data.class_sums import UNIT
from fedmix_common.errors import RefusedError
from fedmix_server.means.centres import pool_of
from support.one_site import DECLARED, experiment, join, rows, stored, traceable, write
from support.public_sets import prose, windows, write_leaf

pytestmark = pytest.mark.usefixtures("known_secret")
NOISY = {"means.kind": "centres", "data.holdout": 0.001}
SIGNED = NOISY | {"means.rehearse": 0.1}


def added(path, settings, policy=None, **changes):
    """The site, its addend and the schema."""
    policy = SitePolicy(**{"allow_rehearsal": True} | (policy or {}))
    site, _, schema = join(path, settings, policy, **changes)
    return site, site.centres_addend(site.describe().records), schema


def vectors(path, x, y):
    np.savez(path, x=np.float32(x), y=y)
    return path


def signs_of(centres):
    """Of `traceable` records: for each signed sum, each record's sign."""
    return (centres.signed.flatten(1) / 255).round()


def test_noise_is_three_times_what_a_record_can_add(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 4000))
    site, addend, _ = added(vectors(tmp_path / "a.npz", x, [0, 1] * 20), NOISY)
    assert float(site.centres()[1].x.std()) == pytest.approx(3 * math.sqrt(4000) / 20, rel=0.05)
    assert addend.tensors["noise"].tolist() == pytest.approx([9 * 4000 * UNIT] * 2)


def test_images_are_shrunk_and_one_wild_record_is_clipped(tmp_path):
    x = (
        np.random.default_rng(0).normal(size=(4000, 1, 16, 16))
        + np.tile([1, -1], 2000)[:, None, None, None]
    )
    x[0, 0, 0, 0] = 1000
    site, addend, schema = added(vectors(tmp_path / "a.npz", x, [0, 1] * 2000), NOISY)
    assert site.centres()[1].x.shape == (2, 1, 8, 8)
    pool = pool_of(addend.tensors, schema)
    wanted = torch.tensor([1.0, -1.0]).view(2, 1, 1, 1).expand(-1, 1, 16, 16)
    torch.testing.assert_close(stored(pool, schema), wanted, atol=0.08, rtol=0)


@pytest.mark.parametrize("settings", [NOISY, SIGNED])
def test_counts_show_only_to_the_floor_and_unnamed_classes_not_at_all(tmp_path, settings):
    x = np.random.default_rng(0).normal(size=(1063, 3))
    y = [0] * 527 + [1] * 527 + [2] * 9
    x[-9:] += 1000
    path, settings = vectors(tmp_path / "a.npz", x, y), settings | {"data.classes": [0, 1, 2]}
    site, addend, schema = added(path, settings)
    assert addend.tensors["counts"].tolist() == [520, 520, 0]
    assert not any(tensor[2].any() for tensor in addend.tensors.values())
    assert stored(pool_of(addend.tensors, schema), schema).abs().max() < 0.2
    assert max(abs(mean) + std for mean, std in site.describe().scales) < 1.2


@pytest.mark.parametrize("settings", [NOISY, SIGNED])
def test_a_later_run_gets_the_same_values_in_its_own_terms(table, settings):
    _, first, schema = added(table, settings)
    write(table, rows(152))
    _, again, _ = added(table, settings | {"seed": 4})
    torch.testing.assert_close(again.tensors, first.tensors, atol=0, rtol=0)
    changes = {"classes": ("Well", "other", "ILL"), "mean": (5, 0, 0), "std": (4, 1, 1)}
    _, restated, other = added(table, settings, **changes)
    before, after = pool_of(first.tensors, schema), pool_of(restated.tensors, other)
    assert restated.tensors["counts"][[2, 0]].tolist() == first.tensors["counts"].tolist()
    if settings is SIGNED:
        torch.testing.assert_close(
            stored(after, other).flip(0), stored(before, schema), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    "settings", [NOISY, SIGNED, NOISY | {"data.task": "regression", "data.label": "age"}]
)
def test_a_category_that_only_other_sites_have_is_zero(table, settings):
    settings = settings | {"data.categories": {"city": ["Rome", "Oslo", "Bern"]}}
    _, addend, schema = added(table, settings)
    inputs = addend.tensors["inputs"]
    assert (inputs == 0).all(0).tolist() == [value == "Rome" for _, value in schema.features]


@pytest.mark.parametrize(("settings", "side"), [(NOISY, 8), (SIGNED, 24)])
def test_small_grey_images_serve_a_run_on_large_colour_ones(tmp_path, settings, side):
    x = np.random.default_rng(0).integers(256, size=(60, 6, 6), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=x, y=[0, 1] * 30)
    _, addend, schema = added(tmp_path / "a.npz", settings, input_shape=(3, 24, 24))
    assert addend.tensors["inputs"].shape == (2, 3, side, side)
    pool = pool_of(addend.tensors, schema)
    assert pool.x.shape == (2, 3, 24, 24) and torch.equal(pool.x[:, 0], pool.x[:, 2])


def test_a_regression_has_one_centre_with_a_noisy_label(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    y = 500 + 100 * x[:, 0]
    site, addend, schema = added(
        vectors(tmp_path / "a.npz", x, y), NOISY | {"data.task": "regression"}
    )
    assert 1e-3 < abs(float(site.centres()[1].y) - y.mean()) < 5
    pool = pool_of(addend.tensors, schema)
    assert (pool.x.shape, pool.y.shape) == ((1, 2), (1, 1)) and abs(float(pool.y)) < 0.05


def test_text_has_one_centre_of_its_symbols_frequencies(tmp_path):
    write_leaf(tmp_path / "text.json", {"author": windows(prose(3000, "a"))})
    _, addend, schema = added(tmp_path / "text.json", NOISY)
    counts, pool = addend.tensors["counts"], pool_of(addend.tensors, schema)
    assert counts.any() and not (counts % 10).any()
    assert pool.x.shape == (1, *schema.input_shape, len(schema.classes))
    torch.testing.assert_close(pool.x[0, 7], counts / counts.sum())


@pytest.mark.parametrize(
    ("layout", "shape", "small"),
    [("signals", (2, 200), (2, 64)), ("volumes", (1, 6, 3, 9), (1, 4, 3, 4))],
)
def test_signals_and_volumes_are_shrunk_too(tmp_path, layout, shape, small):
    path = vectors(
        tmp_path / "a.npz", np.random.default_rng(0).normal(size=(40, *shape)), [0, 1] * 20
    )
    site, addend, schema = added(path, NOISY | {"data.layout": layout})
    assert site.centres()[1].x.shape == (2, *small)
    assert pool_of(addend.tensors, schema).x.shape == (2, *shape)


def test_a_budget_raises_the_noise_and_covers_the_counts(tmp_path):
    x, classes = np.full((200, 2000), 0.5), [*range(400)]
    x[:, 0] = np.linspace(0, 1, 200)
    settings = NOISY | {"data.bounds": [0, 1], "data.classes": classes, "means.epsilon": 1}
    site, _, _ = added(vectors(tmp_path / "a.npz", x, [0, 1] * 100), settings)
    centres, sigma = site.centres()[1], 2 * gaussian_sigma(1, 1e-5)
    assert float(centres.noise[0]) == pytest.approx(sigma * math.sqrt(2000))
    assert float(centres.x[0].std()) == pytest.approx(sigma * math.sqrt(2000) / 400, rel=0.25)
    assert 15 < len(centres) < 70  # of 398 empty classes, 9% pass the floor by chance


def test_a_site_too_small_for_a_centre_stays_out_of_the_sum(tmp_path):
    path = write(tmp_path / "a.csv", rows(9))
    for settings in (NOISY, SIGNED):
        _, addend, _ = added(path, settings | {"data.classes": ["ill", "well"]})
        assert addend.records == 0 and not any(map(torch.any, addend.tensors.values()))


def test_signed_sums_have_the_floor_on_each_side_and_a_row_for_each_floor(tmp_path):
    site, addend, _ = added(
        traceable(tmp_path / "a.npz", [0] * 47 + [1] * 19), SIGNED, {"min_group": 1}
    )
    assert addend.tensors["counts"].tolist() == [46, 18]
    assert not signs_of(site.centres()[1]).sum(1).any()
    x = np.random.default_rng(0).normal(size=(66, 5))
    site, addend, _ = added(vectors(tmp_path / "b.npz", x, [0] * 47 + [1] * 19), SIGNED)
    assert addend.tensors["counts"].tolist() == [40, 0]
    assert addend.tensors["signed counts"].sum(1).tolist() == [4 * 40, 0]
    np.testing.assert_allclose(site.centres()[1].x[0], x[:47].mean(0), atol=1e-6)


def test_signed_sums_vary_as_their_class_does(tmp_path):
    mixing = np.array([[2, 1, 0], [0, 1, 0], [0, 0, 0.1]])
    x = 50 + np.random.default_rng(0).normal(size=(6000, 3)) @ mixing
    _, addend, schema = added(vectors(tmp_path / "a.npz", x, [0, 1] * 3000), SIGNED)
    spread = pool_of(addend.tensors, schema).spread * torch.tensor(schema.std)
    assert len(spread) == 512
    np.testing.assert_allclose(spread.T @ spread / 512, mixing.T @ mixing, rtol=0.2, atol=0.05)


def test_a_column_that_varies_in_few_records_adds_nothing_of_them(tmp_path):
    lines = [
        f"{row},{7 + 3 * (n < 18)},{n * 3 + 1 if n < 20 else ''}" for n, row in enumerate(rows(40))
    ]
    site, _, _ = added(write(tmp_path / "a.csv", lines, "age,city,label,dose,weight"), SIGNED)
    centres = site.centres()[1]
    assert centres.signed[:, 0].all() and not centres.signed[:, 3:].any()
    assert centres.x[:, 3].tolist() == [7, 7] and centres.x[:, 4].isnan().all()


def test_rehearsal_needs_consent_and_no_budget_and_is_logged(table):
    with pytest.raises(RefusedError, match="--allow-rehearsal"):
        Site(table, SitePolicy(), experiment(SIGNED))
    with pytest.raises(RefusedError, match="--allow-rehearsal"):
        Site(table, SitePolicy(min_sites=1), experiment({"means.rehearse": 0.1}))
    with pytest.raises(RefusedError, match="budget"):
        Site(table, SitePolicy(allow_rehearsal=True, epsilon=1), experiment(SIGNED | DECLARED))
    noisy = added(table, NOISY)[1]
    assert not site_audit().path.exists()
    assert added(table, SIGNED)[1].tensors["signed"].any()
    assert json.loads(site_audit().path.read_text())["to"] == "rehearsal"
    torch.testing.assert_close(added(table, NOISY)[1].tensors, noisy.tensors, atol=0, rtol=0)


def test_an_earlier_release_of_groups_is_followed_by_no_centres_without_consent(table, caplog):
    join(table, {"data.holdout": 0.001})
    assert added(table, NOISY)[1].records == 0
    assert "adds no class centres" in caplog.text
    with pytest.raises(RefusedError, match=r"another kind.*--allow-new-release"):
        added(table, SIGNED)
    assert added(table, NOISY, {"allow_new_release": True})[1].records == 150
    with pytest.raises(RefusedError, match="another kind"):
        join(table)


def test_a_site_that_adds_centres_has_no_groups_to_send(table):
    assert len(join(table, NOISY)[1]) == 0


@pytest.mark.parametrize("settings", [NOISY, SIGNED])
def test_inspecting_shows_what_joining_adds(table, tmp_path, settings):
    policy = SitePolicy(allow_rehearsal=True)
    lines = list(inspect_site(table, policy, experiment(settings), tmp_path))
    assert "  'ill': counts as 70 records" in lines and not site_audit().path.exists()
    shown = np.loadtxt(tmp_path / "means.csv", delimiter=",", skiprows=1)
    centres = added(table, settings)[0].centres()[1]
    assert len(shown) == (16 if settings is SIGNED else 2)
    np.testing.assert_allclose(shown[:2], torch.cat([torch.eye(2), centres.x], 1), 1e-5, 1e-6)


def test_centres_that_are_mostly_noise_are_pulled_together(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 500))
    site, addend, schema = added(vectors(tmp_path / "a.npz", x, [0, 1] * 20), NOISY)
    own, pool = site.centres()[1].x, pool_of(addend.tensors, schema).x
    assert (pool[0] - pool[1]).norm() < 0.2 * (own[0] - own[1]).norm()
