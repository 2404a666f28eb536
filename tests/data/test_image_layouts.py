import gzip
import hashlib

import numpy as np
import pytest

from fedmix_common.errors import InputError
from support.public_sets import contents, expected, images, load, png, write_leaf, write_parquet

COLOUR, GREY = (3, 32, 32), (1, 28, 28)
FEMNIST_COLUMNS = ("image", "character")


def assert_holds(benchmark, train, test):
    assert contents(*benchmark.clients.values()) == expected(*train)
    assert contents(benchmark.test) == expected(*test)
    assert benchmark.schema.bounds == (0, 255)


def write_idx(folder, train, test, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for split, (x, y) in {"train": train, "t10k": test}.items():
        for name, array in {"images-idx3": x[:, 0], "labels-idx1": y.astype(np.uint8)}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content = header + array.tobytes()
            file = folder / f"{split}-{name}-ubyte{suffix}"
            file.write_bytes(gzip.compress(content) if suffix else content)


def binary(x, *labels):
    return np.column_stack([*labels, x.reshape(len(x), -1)]).astype(np.uint8).tobytes()


@pytest.fixture
def cifar(tmp_path):
    train, test = images(20, COLOUR), images(10, COLOUR, seed=1)
    for shard in range(2):
        file = tmp_path / f"hub/plain_text/train-0000{shard}-of-00002.parquet"
        write_parquet(file, train[0][shard::2], train[1][shard::2])
    write_parquet(tmp_path / "hub/plain_text/test-00000-of-00001.parquet", *test)
    return tmp_path / "hub", train, test


def test_copies_of_cifar10_in_another_layout_and_order_give_the_same_split(cifar, tmp_path):
    hub, (x, y), test = cifar
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for batch in range(5):
        (folder / f"data_batch_{batch + 1}.bin").write_bytes(binary(x[batch::5], y[batch::5]))
    (folder / "test_batch.bin").write_bytes(binary(*test))
    from_hub, from_binary = load("cifar10", hub), load("cifar10", tmp_path)
    assert_holds(from_hub, (x, y), test)
    assert from_hub.schema.mean == pytest.approx(x.mean(axis=(0, 2, 3)))
    assert from_hub.fingerprint == from_binary.fingerprint
    assert contents(from_hub.clients["client-0"]) == contents(from_binary.clients["client-0"])


def test_a_changed_file_is_read_again_and_changes_the_fingerprint(cifar):
    hub, train, (x, y) = cifar
    before = load("cifar10", hub).fingerprint
    x[0, 2, 31, 31] ^= 1
    write_parquet(hub / "plain_text/test-00000-of-00001.parquet", x, y)
    assert_holds(load("cifar10", hub), train, (x, y))
    assert load("cifar10", hub).fingerprint != before


def test_cifar100_uses_the_fine_labels(tmp_path):
    train, test = images(30, COLOUR, 100), images(25, COLOUR, 100, seed=1)
    for name, (x, y) in {"train": train, "test": test}.items():
        (tmp_path / f"{name}.bin").write_bytes(binary(x, y // 5, y))
    assert_holds(load("cifar100", tmp_path), train, test)


def test_python_batches_are_opened_only_with_the_known_checksums(tmp_path, monkeypatch):
    import pickle  # the format in which CIFAR is published

    from torchvision.datasets import CIFAR100

    train, test = images(8, COLOUR), images(4, COLOUR, seed=1)
    folder = tmp_path / "cifar-100-python"
    folder.mkdir()

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return hashlib.md5((folder / name).read_bytes()).hexdigest()

    checksums = {
        name: write(name, {"data": x.reshape(len(x), -1), "fine_labels": y.tolist()})
        for name, (x, y) in {"train": train, "test": test}.items()
    }
    with pytest.raises(InputError, match="not safe to open"):
        load("cifar100", tmp_path)
    for name, checksum in checksums.items():
        monkeypatch.setattr(CIFAR100, f"{name}_list", [[name, checksum]])
    monkeypatch.setitem(CIFAR100.meta, "md5", write("meta", {"fine_label_names": []}))
    assert_holds(load("cifar100", folder), train, test)


def test_one_torchvision_root_serves_both_mnists(tmp_path):
    digits = images(12, GREY), images(5, GREY, seed=1)
    clothes = images(12, GREY, seed=2), images(5, GREY, seed=3)
    write_idx(tmp_path / "MNIST/raw", *digits)
    write_idx(tmp_path / "FashionMNIST/raw", *clothes, suffix=".gz")
    assert_holds(load("mnist", tmp_path), *digits)
    assert_holds(load("fashion-mnist", tmp_path), *clothes)
    with pytest.raises(InputError, match="holds MNIST, but"):
        load("fashion-mnist", tmp_path / "MNIST/raw")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_cut_or_missing_idx_file_is_named(tmp_path, suffix):
    write_idx(tmp_path, images(12, GREY), images(5, GREY), suffix)
    file = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*t10k-images"):
        load("mnist", tmp_path)
    file.unlink()
    with pytest.raises(InputError, match="lacks the file t10k-images"):
        load("mnist", tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file, x, y: file.unlink(), "no test records"),
        (lambda file, x, y: next(file.parent.glob("train*")).unlink(), "only 1 of the 2 files"),
        (lambda file, x, y: file.write_bytes(file.read_bytes()[:999]), "as Parquet"),
        (lambda file, x, y: write_parquet(file, x, y + 1), "numbers from 0 to 9"),
        (lambda file, x, y: write_parquet(file, x, [None, *y[1:]]), "empty cell"),
        (lambda file, x, y: write_parquet(file, x[:, :, :9], y), "32x9 pixels"),
        (lambda file, x, y: write_parquet(file, [png(x[0])[:99]], y[:1]), "not a whole image"),
        (lambda file, x, y: write_parquet(file, x, y, ("img", "fine_label")), "no column label"),
        (lambda file, x, y: write_parquet(file, x, y, class_names=list("0123456789")), "0, 1, 2"),
    ],
)
def test_a_spoilt_parquet_copy_is_refused_with_the_cause(cifar, spoil, message):
    hub, _, test = cifar
    spoil(hub / "plain_text/test-00000-of-00001.parquet", *test)
    with pytest.raises(InputError, match=message):
        load("cifar10", hub)


def test_femnist_tests_the_drawn_writers_on_their_own_tenth_and_decodes_no_others(tmp_path):
    x, y = images(120, GREY, 62)
    writers = np.array([f"f{index % 6}" for index in range(120)])
    file = tmp_path / "train-00000-of-00001.parquet"
    write_parquet(file, x, y, FEMNIST_COLUMNS, writer_id=writers)
    first = load("femnist", file, data={"holdout": 0.1}, kind="natural", clients=3)
    held_out = set(contents(first.test))
    assert len(held_out) == 6
    for name, subset in first.clients.items():
        own = set(expected(x[writers == name], y[writers == name]))
        assert (len(subset), set(contents(subset))) == (18, own - held_out)

    cells = [cell if who in first.clients else b"?" for cell, who in zip(x, writers, strict=True)]
    write_parquet(file, cells, y, FEMNIST_COLUMNS, writer_id=writers)
    second = load("femnist", file, data={"holdout": 0.1}, kind="natural", clients=3)
    assert second.fingerprint == first.fingerprint


def test_femnist_from_leaf_keeps_leafs_split_for_the_drawn_writers(tmp_path):
    parts = {
        split: {name: images(count, GREY, seed=count + ord(name)) for name in "abc"}
        for split, count in {"train": 9, "test": 2}.items()
    }
    for split, users in parts.items():
        lists = {
            n: ((x.reshape(len(x), -1) / 255).tolist(), y.tolist()) for n, (x, y) in users.items()
        }
        write_leaf(tmp_path / split / "all_data.json", lists)
    benchmark = load("femnist", tmp_path, kind="natural")
    assert len(benchmark.clients) == 2
    for name, subset in benchmark.clients.items():
        assert contents(subset) == expected(*parts["train"][name])
    tests = [record for name in benchmark.clients for record in expected(*parts["test"][name])]
    assert contents(benchmark.test) == sorted(tests)
