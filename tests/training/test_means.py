import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedmix import make_means
from fedmix_client.means.averaging import average_groups, draw_groups
from fedmix_client.means.sharing import release_means
from fedmix_common.data.records import Subset
from fedmix_common.errors import InputError
from fedmix_common.experiment.loading import from_keys
from support.tiny import random_subset, schema_of, subset_of

FOUR = subset_of([[1.0], [3.0], [10.0], [14.0]], [0, 0, 1, 1])


def sent(settings, share=FOUR, schema=None, **options):
    schema = schema or schema_of(tuple(share.records.x.shape[1:]))
    experiment = from_keys({"recipe": "plain", **settings})
    return release_means(experiment, schema, "a", 0, share, **options)


@given(
    labels=st.lists(st.integers(0, 3), max_size=40),
    size=st.integers(1, 12) | st.just("all"),
    grouping=st.sampled_from(["random", "class"]),
    floor=st.integers(1, 8),
)
def test_groups_are_disjoint_and_never_below_the_floor(labels, size, grouping, floor):
    y = torch.tensor(labels, dtype=torch.long)
    groups = draw_groups(y, size, grouping, np.random.default_rng(0), floor)
    used = sorted(position for group in groups for position in group.tolist())
    assert used == (list(range(len(y))) if len(y) >= floor else [])
    least = floor if size == "all" else max(size, floor)
    for group in groups:
        assert len(group) >= min(least, len(y))
        assert size == "all" or len(group) < 2 * least
    if grouping == "class" and all(labels.count(label) >= least for label in labels):
        assert all(len(y[group].unique()) == 1 for group in groups)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 0, 0, 1, 1, 1, 2], [[0, 0, 0], [1, 1, 1, 2]]),
        ([3, 0, 0, 0, 1, 2, 1], [[0, 0, 0], [1, 1, 2, 3]]),
        ([0, 1, 2, 0, 1, 2], [[0, 0, 1], [1, 2, 2]]),
    ],
)
def test_a_rare_class_shares_a_group_and_is_never_a_mean_of_its_own(labels, expected):
    y = torch.tensor(labels)
    groups = draw_groups(y, 3, "class", np.random.default_rng(0))
    assert [y[group].tolist() for group in groups] == expected


def test_random_groups_do_not_depend_on_the_labels():
    first, second = (
        [group.tolist() for group in draw_groups(y, 3, "random", np.random.default_rng(4))]
        for y in (torch.zeros(10), torch.arange(10))
    )
    assert first == second


def test_a_mean_is_of_standardised_inputs_and_one_hot_labels():
    means = sent({}, schema=schema_of((1,), mean=1.0, std=2.0))
    assert (means.x.tolist(), means.y.tolist()) == ([[3.0]], [[0.5, 0.5]])


def test_groups_of_one_are_the_records():
    assert sorted(sent({"means.group_size": 1}).x.flatten().tolist()) == [1, 3, 10, 14]


def test_same_class_groups():
    means = sent({"means.grouping": "class"})
    assert (means.x.tolist(), means.y.tolist()) == ([[2.0], [12.0]], [[1, 0], [0, 1]])


@pytest.mark.parametrize(("cutoff", "count"), [(4, 1), (5, 0)])
def test_a_client_below_the_cutoff_sends_nothing(cutoff, count):
    means = sent({"means.cutoff": cutoff})
    assert (means.x.shape, means.y.shape) == ((count, 1), (count, 2))


def test_a_sites_groups_are_used_as_given():
    assert sent({}, groups=[torch.tensor([0, 3])]).x.tolist() == [[7.5]]


def test_noise_has_the_stated_deviation_and_follows_the_seed():
    share, grouped = random_subset(1000, (2,)), {"means.group_size": 1}
    clean = sent(grouped, share)
    noisy, again = (sent({**grouped, "means.noise": 0.3}, share) for _ in range(2))
    assert (noisy.x - clean.x).std().item() == pytest.approx(0.3, rel=0.06)
    assert (noisy.y - clean.y).std().item() == pytest.approx(0.3, rel=0.06)
    assert torch.equal(noisy.x, again.x)


@pytest.mark.parametrize("settings", [{"means.noise": 0.3}, {"means.epsilon": 1.0}])
def test_a_sites_noise_never_comes_from_the_seed(settings):
    schema = schema_of((40,)).model_copy(update={"bounds": (-3.0, 3.0)})

    def release():
        share = random_subset(200, (40,))
        return sent(settings, share, schema, groups=[torch.arange(200)]).x

    assert not torch.equal(release(), release())


def test_text_means_are_token_frequencies():
    share = subset_of(torch.tensor([[0, 1], [2, 1]], dtype=torch.uint8), [0, 2])
    means = average_groups(share, [torch.arange(2)], schema_of((2,), 3, "text"))
    assert means.x.tolist() == [[[0.5, 0, 0.5], [0, 1, 0]]]


def test_a_large_share_is_averaged_a_batch_at_a_time():
    records = random_subset(40, (2**15,)).records
    share, sizes = Subset(records, torch.arange(39, 9, -1)), []
    groups = draw_groups(records.y[share.rows], 13, "random", np.random.default_rng(0))
    means = average_groups(share, groups, schema_of((2**15,)), lambda x: sizes.append(len(x)) or x)
    torch.testing.assert_close(means.x, torch.stack([share.take(g).x.mean(0) for g in groups]))
    assert max(sizes) < 10


def test_make_means_averages_bytes_without_overflow():
    mean_x, mean_y = make_means(torch.tensor([[255], [254]]).byte(), torch.tensor([0, 2]), 3)
    assert (mean_x.tolist(), mean_y.tolist()) == ([[254.5]], [[0.5, 0, 0.5]])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2, 0], {}, "from 0 to 1"),
        ([0, 1], {}, "one integer class index for each"),
        ([0, 1, 1, 0], {"group_size": 0}, "group_size"),
        ([0, 1, 1, 0], {"grouping": "label"}, "grouping"),
    ],
)
def test_make_means_names_bad_arguments(y, options, message):
    with pytest.raises(InputError, match=message):
        make_means(FOUR.records.x, torch.tensor(y), 2, **options)
