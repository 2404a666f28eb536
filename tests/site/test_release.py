"""A site makes one release of its records, and its ledger holds it to that."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree
from fedmix_common.errors import RefusedError, StorageError
from fedmix_common.storage import state_dir
from support.one_site import DECLARED, experiment, join, rows, same, stored, traceable, write

pytestmark = pytest.mark.usefixtures("known_secret")


@pytest.mark.parametrize(
    "later",
    [{"seed": 5}, {"data.holdout": 0.21}, {"means.group_size": 11}, {"means.grouping": "class"}],
)
def test_a_later_experiment_gets_the_same_release_and_split(table, later):
    first, means, _ = join(table, {"means.group_size": 10})
    again, repeated, _ = join(table, {"means.group_size": 10, **later})
    assert len(means) == 12 and same(means, repeated)
    assert again.describe() == first.describe()
    assert torch.equal(again.test.rows, first.test.rows)


def test_another_schema_only_restates_the_release(table):
    _, means, schema = join(table, {"means.group_size": 20})
    age, city = schema.columns
    _, restated, other = join(
        table,
        classes=("Well", "other", "ILL"),
        columns=(city.model_copy(update={"categories": ("Rome", "Oslo", "Bern")}), age),
        input_shape=(4,),
        mean=(0, 0, 0, 5),
        std=(1, 1, 1, 2),
        quantiles=(),
    )
    np.testing.assert_allclose(stored(restated, other)[:, [3, 2, 1]], stored(means, schema), 1e-5)
    assert torch.equal(restated.y[:, [2, 0]], means.y)


def test_another_image_size_only_resizes_the_release(tmp_path):
    path = traceable(tmp_path / "site.npz", [0, 1] * 30)
    _, means, _ = join(path)
    site, larger, _ = join(path, {"data.image_size": 24}, input_shape=(3, 24, 24))
    resized = torch.nn.functional.interpolate(means.x, 24, mode="bilinear").expand(-1, 3, -1, -1)
    np.testing.assert_allclose(larger.x, resized, atol=1e-5)
    assert site.train.records.x.shape == (60, 3, 24, 24)


@pytest.mark.parametrize("lines", [rows(150)[::-1], rows(153), rows(148, start=2)])
def test_moved_and_edited_data_gets_the_same_release(table, tmp_path, lines):
    _, means, _ = join(table)
    assert same(join(write(tmp_path / "moved" / "new.csv", lines))[1], means)


def test_unrelated_data_on_the_same_machine_gets_its_own_release(table, tmp_path):
    _, means, schema = join(table)
    _, others, their_schema = join(write(tmp_path / "other.csv", rows(150, start=1000)))
    assert stored(others, their_schema)[0, 0] > 400 > stored(means, schema)[0, 0]


@pytest.mark.parametrize(
    ("settings", "policy", "reason"),
    [
        ({"data.label": "city", "data.ignore": ["label"]}, {}, "the label was 'label'"),
        ({}, {}, "column 'city' was not part of it"),
        ({"data.ignore": ["city"]}, {"min_group": 20}, "its floor was 10"),
        ({"data.ignore": ["city"], **DECLARED, "means.epsilon": 9}, {}, "its budget was none"),
    ],
)
def test_a_different_release_needs_consent(table, settings, policy, reason):
    join(table, {"data.ignore": ["city"]})
    with pytest.raises(RefusedError, match=f"{reason}.*--allow-new-release"):
        Site(table, SitePolicy(**policy), experiment(settings))
    Site(table, SitePolicy(**policy, allow_new_release=True), experiment(settings))


def test_corrected_labels_are_not_answered_with_the_old_ones(table):
    join(table)
    write(table, [row.replace("ill", "sick") for row in rows(150)])
    with pytest.raises(RefusedError, match="no class 'sick'"):
        join(table)
    assert join(table, policy=SitePolicy(allow_new_release=True))[2].classes == ("sick", "well")


def test_swapped_labels_are_not_answered_with_the_old_ones(tmp_path):
    labels = np.arange(100) % 2
    join(traceable(tmp_path / "site.npz", labels))
    with pytest.raises(RefusedError, match="other labels now"):
        join(traceable(tmp_path / "site.npz", 1 - labels))


def test_a_table_with_many_other_labels_is_not_answered_with_the_old_ones(table):
    join(table)
    flipped = [
        row.replace("ill", "?").replace("well", "ill").replace("?", "well") for row in rows(60)
    ]
    write(table, flipped + rows(90, start=60))
    with pytest.raises(RefusedError, match="other labels"):
        join(table)


@pytest.mark.parametrize("lines", [rows(140, start=10), rows(170), rows(150, start=10)])
def test_edits_never_move_a_trained_record_into_the_holdout(table, lines):
    def ages(share):
        return set(share.take(slice(None)).x[:, 0].tolist())

    before = join(table)[0]
    after = join(write(table, lines))[0]
    assert len(after.test) >= 20 and ages(after.test) <= ages(before.test)
    assert after.marks("").holdout == before.marks("").holdout


def test_before_joining_a_coordinator_cannot_get_statistics_of_another_split(table):
    first = Site(table, SitePolicy(), experiment({"data.ignore": ["city"]})).describe()
    second = Site(table, SitePolicy(), experiment({"data.holdout": 0.21})).describe()
    assert (len(second.columns), second.columns[0], second.records) == (2, first.columns[0], 120)


def test_of_two_descriptions_of_one_file_only_the_newer_may_join(table):
    older = Site(table, SitePolicy(), experiment({"data.ignore": ["city"]}))
    join(table)
    with pytest.raises(RefusedError, match="Another process"):
        older.prepare(agree({"site": older.describe()}, experiment()))


def test_consent_covers_one_release_however_often_the_coordinator_changes_its_mind(table):
    join(table)
    policy = SitePolicy(allow_new_release=True)
    counts = [len(join(table, {"means.group_size": size}, policy)[1]) for size in (10, 20, 30)]
    assert counts == [12, 12, 12]
    assert len(join(table, {"means.group_size": 20}, SitePolicy(allow_new_release=True))[1]) == 6


def test_two_sites_that_race_make_one_release(table):
    sites = [Site(table, SitePolicy(), experiment({"means.group_size": size})) for size in (10, 20)]
    with ThreadPoolExecutor() as threads:
        one, other = threads.map(Site.release, sites)
    assert same(one.means, other.means)


def test_a_damaged_ledger_stops_the_site(table):
    join(table)
    (entry,) = (state_dir() / "ledger").iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:40])
    with pytest.raises(StorageError, match="damaged"):
        join(table)


def test_a_coordinator_gets_one_description_from_each_start(table):
    policy = SitePolicy()
    first = Site(table, policy, experiment({"data.ignore": ["city"]})).describe()
    assert (
        Site(table, policy, experiment({"data.ignore": ["city"], "data.missing": [20]})).describe()
        == first
    )
    with pytest.raises(RefusedError, match="'city' was not part of it"):
        Site(table, policy, experiment())
