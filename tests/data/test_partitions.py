import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmix_common.data.partitions import deal, draw_owners, thinned
from fedmix_common.errors import InputError
from fedmix_common.experiment.partition import Partition

CIFAR_LABELS = np.arange(50_000) % 10
class_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=8)
seeds = st.integers(0, 2**32)


def labels_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)) * 2, sizes))


def assert_deals_every_record_once(parts, clients, records):
    assert len(parts) == clients
    assert min(map(len, parts)) >= 1
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(records))


@given(class_sizes, st.sampled_from(["iid", "dirichlet"]), st.floats(1e-9, 1e6), seeds, st.data())
def test_every_record_goes_to_one_client_and_nobody_is_empty(sizes, kind, alpha, seed, data):
    labels = labels_of(sizes)
    partition = Partition(kind=kind, clients=data.draw(st.integers(1, len(labels))), alpha=alpha)
    parts = deal(labels, partition, seed)
    assert_deals_every_record_once(parts, partition.clients, len(labels))
    assert all(map(np.array_equal, parts, deal(labels, partition, seed)))
    if kind == "iid":
        assert np.ptp([len(part) for part in parts]) <= 1


@settings(max_examples=200)
@given(class_sizes, st.integers(1, 30), st.integers(1, 5), seeds)
def test_clients_get_exactly_their_classes_whenever_that_is_possible(sizes, clients, each, seed):
    labels = labels_of(sizes)
    partition = Partition(kind="classes", clients=clients, classes_per_client=each)
    if sum(min(size, clients) for size in sizes) < clients * each:
        with pytest.raises(InputError, match="partition"):
            deal(labels, partition, seed)
        return
    parts = deal(labels, partition, seed)
    assert [len(set(labels[part])) for part in parts] == [each] * clients
    rows = np.concatenate(parts)
    assert len(set(rows)) == len(rows)
    if clients * each >= len(sizes):
        assert len(rows) == len(labels)


def test_the_papers_cifar_clients_have_equal_shards_and_varied_pairs():
    parts = deal(CIFAR_LABELS, Partition(clients=60, classes_per_client=2), 0)
    shards = np.concatenate([np.unique_counts(CIFAR_LABELS[part]).counts for part in parts])
    assert set(shards) == {416, 417}
    assert len({frozenset(CIFAR_LABELS[part]) for part in parts}) > 20


@pytest.mark.parametrize("kind", ["iid", "classes", "dirichlet"])
def test_ten_thousand_clients(kind):
    parts = deal(CIFAR_LABELS, Partition(kind=kind, clients=10_000), 0)
    assert_deals_every_record_once(parts, 10_000, 50_000)


@pytest.mark.parametrize("kind", ["iid", "classes", "dirichlet"])
def test_the_seed_changes_the_partition(kind):
    first, second = (deal(CIFAR_LABELS[:500], Partition(kind=kind), seed) for seed in (0, 1))
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.01, 0.85, 1.0), (100.0, 0.1, 0.2)])
def test_alpha_sets_the_skew_over_500_clients(alpha, low, high):
    parts = deal(CIFAR_LABELS, Partition(kind="dirichlet", clients=500, alpha=alpha), 0)
    assert_deals_every_record_once(parts, 500, 50_000)
    in_main_class = sum(np.bincount(CIFAR_LABELS[part]).max() for part in parts) / 50_000
    assert low < in_main_class <= high


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        (Partition(kind="iid", clients=1_000_000), "too few for 1,000,000 clients"),
        (Partition(classes_per_client=11), "the data has 10 classes"),
        (Partition(clients=30_000), "too few records to give 30,000 clients 2 classes"),
        (Partition(records_per_client=1), "records_per_client is less"),
    ],
)
def test_impossible_partitions_are_refused(partition, message):
    with pytest.raises(InputError, match=message):
        deal(CIFAR_LABELS, partition, 0)


def test_classes_that_no_client_holds_are_reported(caplog):
    deal(CIFAR_LABELS, Partition(clients=3), 0)
    assert "only 6 of the 10 classes" in caplog.text


def test_owners_are_drawn_by_seed_and_size_but_not_by_their_order():
    sizes = {f"writer{size}": size for size in range(100)}

    def draw(clients, seed=0, sizes=sizes):
        partition = Partition(kind="natural", clients=clients, min_records=20, max_records=59)
        return draw_owners(sizes, partition, seed)

    assert {sizes[name] for name in draw(40)} == set(range(20, 60))
    assert set(draw(5)) < set(draw(10))
    assert draw(10) == draw(10, sizes=dict(reversed(sizes.items()))) != draw(10, seed=1)
    with pytest.raises(InputError, match="99 owners, of which 40"):
        draw(41)


def test_thinning_keeps_rare_classes_and_the_shares_of_the_rest():
    labels = np.repeat([0, 1, 2], [600, 300, 1])
    kept = thinned(labels, 31, np.random.default_rng(0))
    assert np.bincount(labels[kept]).tolist() == [20, 10, 1]
