import numpy as np
import pytest
import torch

from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment, load_experiment
from support.public_sets import contents, expected, load


def training_rows(benchmark):
    return torch.cat([subset.rows for subset in benchmark.clients.values()])


def test_the_demo_splits_all_of_scikit_learns_digits():
    from sklearn.datasets import load_digits

    benchmark = load_benchmark(load_experiment("demo"), None)
    x, y = load_digits(return_X_y=True)
    assert contents(benchmark.test, *benchmark.clients.values()) == expected(x.astype(np.uint8), y)
    assert list(benchmark.clients) == [f"client-{index}" for index in range(20)]
    assert {len(subset.take(slice(None)).y.unique()) for subset in benchmark.clients.values()} == {
        2
    }
    held_out = benchmark.test.take(slice(None)).y.bincount().numpy()
    assert np.abs(held_out - 0.2 * np.bincount(y)).max() < 1
    assert (benchmark.schema.input_shape, benchmark.schema.bounds) == ((1, 8, 8), (0, 16))


def test_validation_replaces_the_test_set_and_never_touches_it():
    plain, tuning = load("digits", None), load("digits", None, data={"validation": 0.25})
    rows = torch.cat([training_rows(tuning), tuning.test.rows])
    assert sorted(rows.tolist()) == sorted(training_rows(plain).tolist())
    assert len(tuning.test) == pytest.approx(0.25 * len(rows), abs=10)


def test_statistics_come_from_the_clients_records_alone():
    benchmark = load("digits", None, data={"validation": 0.5}, records_per_client=15)
    assert [len(subset) for subset in benchmark.clients.values()] == [15, 15]
    x = benchmark.test.records.x[training_rows(benchmark)].double()
    assert benchmark.schema.mean == pytest.approx([x.mean().item()], abs=1e-12)
    assert benchmark.schema.std == pytest.approx([x.std(correction=0).item()], abs=1e-12)


def test_test_records_draws_from_the_test_set():
    whole, drawn = load("digits", None), load("digits", None, data={"test_records": 50})
    assert len(set(drawn.test.rows.tolist()) & set(whole.test.rows.tolist())) == 50
    assert torch.equal(training_rows(whole), training_rows(drawn))
    assert load("digits", None, data={"test_records": 10**6}).fingerprint == whole.fingerprint


def test_the_fingerprint_follows_the_split_and_not_the_cache(tmp_path, monkeypatch):
    first = load("digits", None).fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert load("digits", None).fingerprint == first
    others = [{"seed": 1}, {"clients": 3}, {"kind": "dirichlet"}, {"data": {"test_records": 9}}]
    assert len({first, *(load("digits", None, **other).fingerprint for other in others)}) == 5


def test_the_experiments_own_path_is_never_opened(tmp_path):
    np.savez(tmp_path / "private.npz", x=np.eye(40), y=np.arange(40) % 2)
    experiment = Experiment(data={"source": "files", "path": str(tmp_path / "private.npz")})
    with pytest.raises(InputError, match=r"data\.path.*--benchmark-data"):
        load_benchmark(experiment, None)


def test_unusable_requests_say_what_to_change(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load("cifar10", tmp_path / "absent")
    with pytest.raises(InputError, match="who owns each record"):
        load("digits", None, kind="natural")
    for source in ("cifar10", "femnist", "mnist", "shakespeare"):
        with pytest.raises(InputError, match=f"holds no copy of {source}"):
            load(source, tmp_path)


@pytest.mark.parametrize(
    ("preset", "set_up"),
    [
        ("femnist", (100, 10, 10, 200, 0.2, "logits", "lenet5", False)),
        ("cifar10", (60, 15, 2, 500, 0.05, "loss", "vgg", True)),
        ("cifar100", (100, 10, 10, 500, 0.1, "loss", "vgg", True)),
        ("shakespeare", (60, 10, 2, 50, 0.1, "logits", "lstm", False)),
        ("cifar10-small", (60, 15, 1, 120, 0.05, "logits", "lenet-small", False)),
    ],
)
def test_presets_keep_their_set_up_and_take_any_method(preset, set_up):
    keys = "partition.clients clients_per_round train.epochs rounds method.lam method.expand"
    keys += " model.name train.augment"
    assert tuple(map(load_experiment(preset).value, keys.split())) == set_up
    assert "method.lam" not in load_experiment(preset, {"method.name": "fedavg"}).resolved()
