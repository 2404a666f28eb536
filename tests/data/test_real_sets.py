import os
from pathlib import Path

import pytest

from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.experiment import load_experiment

pytestmark = pytest.mark.real_data


def load(preset, folder, clients=None):
    root = os.environ.get("FEDMIX_TEST_DATA") or pytest.skip("FEDMIX_TEST_DATA is not set")
    settings = {"partition.clients": clients, "clients_per_round": 1} if clients else {}
    return load_benchmark(load_experiment(preset, settings), Path(root) / folder)


def sizes(benchmark):
    return sum(map(len, benchmark.clients.values())), len(benchmark.test)


def classes_held(benchmark):
    return {len(subset.records.y[subset.rows].unique()) for subset in benchmark.clients.values()}


def test_cifar10_has_the_published_size_and_channel_means():
    benchmark = load("cifar10", "cifar10")
    assert (sizes(benchmark), classes_held(benchmark)) == ((50_000, 10_000), {2})
    means = [mean / 255 for mean in benchmark.schema.mean]
    assert means == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)


def test_cifar100_clients_hold_twenty_classes():
    assert classes_held(load("cifar100", "cifar100-sample")) == {20}


def test_femnist_holds_out_a_tenth_of_a_hundred_writers():
    benchmark = load("femnist", "femnist")
    train, test = sizes(benchmark)
    assert len(benchmark.clients) == 100
    assert test / (train + test) == pytest.approx(0.1, abs=0.005)
    assert benchmark.schema.mean[0] > 200  # dark ink on white


def test_femnist_from_leaf():
    assert sizes(load("femnist", "leaf/femnist", clients=5)) == (659, 75)


@pytest.mark.parametrize(("folder", "clients"), [("shakespeare", 60), ("leaf/shakespeare", 10)])
def test_no_shakespeare_passage_is_on_both_sides(folder, clients):
    benchmark = load("shakespeare", folder, clients)

    def passages(subset):
        return {row.tobytes() for row in subset.take(slice(None)).x[:, :60].numpy()}

    tested = passages(benchmark.test)
    assert len(tested) > 3000
    assert not any(tested & passages(subset) for subset in benchmark.clients.values())
