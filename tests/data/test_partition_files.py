"""Partitions with a seed of their own, and as files of indices."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedmix.inspection import inspect_benchmark
from fedmix_common import limits
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.windows import SYMBOLS
from fedmix_common.errors import ConflictError, InputError
from fedmix_common.experiment import load_experiment
from fedmix_common.experiment.indices import unpack
from fedmix_common.experiment.loading import to_toml
from fedmix_common.wire.experiment import decode_experiment, encode_experiment
from support.federation import model_hash, small
from support.public_sets import contents, expected, images, png, prose, windows, write_parquet

SPLIT = {"b": [7, 0, 3], "a": [4, 1]}


@pytest.fixture
def listing(tmp_path):
    def write(clients):
        text = clients if isinstance(clients, str) else json.dumps(clients)
        (tmp_path / "split.json").write_text(text)
        return {"partition.file": tmp_path / "split.json"}

    return write


def load(settings, source="digits", path=None):
    return load_benchmark(load_experiment("demo", {"data.source": source} | settings), path)


def holds_split(benchmark, x, y):
    held = [(name, contents(subset)) for name, subset in benchmark.clients.items()]
    return held == [(name, expected(x[rows], y[rows])) for name, rows in SPLIT.items()]


@pytest.fixture
def table(tmp_path):
    rows = [f"w{row % 5},{row * 37 % 91 + 0.5},{row % 2}\n" for row in range(100)]
    (tmp_path / "t.csv").write_text("ward,dose,label\n" + "".join(rows))
    return tmp_path / "t.csv"


@pytest.fixture
def writers(tmp_path):
    x, y = images(60, (1, 28, 28))
    names = [f"w{row % 6}" for row in range(60)]
    write_parquet(tmp_path / "train.parquet", x, y, ("image", "character"), writer_id=names)
    return tmp_path / "train.parquet"


@pytest.fixture
def roles(tmp_path):
    rows = [f'{role},"{prose(900, role).replace(chr(34), " ")}"\n' for role in "zab"]
    (tmp_path / "roles.csv").write_text("character_id,text\n" + "".join(rows))
    return tmp_path / "roles.csv"


@pytest.fixture(params=["digits", "files", "femnist", "shakespeare"])
def drawn(request, table, writers, roles):
    """Settings under which every part of a split is drawn, and the data."""
    source = request.param
    path = {"files": table, "femnist": writers, "shakespeare": roles}.get(source)
    keys = {"partition.clients": 2, "partition.records_per_client": 5, "data.validation": 0.2}
    keys |= {"partition.kind": "natural"} if path else {}
    return keys | ({"data.group": "ward"} if source == "files" else {}), source, path


def test_a_partition_seed_fixes_the_split_and_by_default_follows_the_seed(drawn):
    keys, *data = drawn
    keys = keys | {"data.test_records": 3}
    first = load(keys | {"seed": 3}, *data).fingerprint
    assert load(keys | {"seed": 4, "partition.seed": 3}, *data).fingerprint == first
    assert load(keys | {"seed": 3, "partition.seed": 0}, *data).fingerprint != first


def test_a_written_partition_gives_the_same_benchmark(drawn, listing):
    keys, *data = drawn
    first = load(keys, *data)
    keys = {key: value for key, value in keys.items() if key.startswith("data.")}
    again = load(keys | listing(first.partition_json()), *data)
    assert again.schema == first.schema and contents(again.test) == contents(first.test)
    assert list(again.clients) == list(first.clients)
    for name, subset in first.clients.items():
        assert again.clients[name].take(slice(None)).x.equal(subset.take(slice(None)).x)


def test_inspects_file_trains_the_same_weights_and_may_not_change(lab, tmp_path):
    experiment = small({"personal.epochs": 0})
    list(inspect_benchmark(experiment, tmp_path))
    file = tmp_path / "partition.json"
    listed = load_experiment(experiment, {"partition.file": file})
    folder = lab.train(listed, "listed")
    assert model_hash(folder.path) == model_hash(lab.train(experiment, "drawn").path)

    clients = json.loads(file.read_text())
    clients["client-0"].pop()
    file.write_text(json.dumps(clients))
    with pytest.raises(ConflictError, match=r"partition\.indices was partition\.json@\w+ and is"):
        lab.serve(load_experiment(experiment, {"partition.file": file}), "listed")
    file.unlink()
    assert load_experiment(folder.path / "experiment.toml").resolved() == listed.resolved()


def test_inspect_does_not_overwrite_the_file_that_it_was_given(tmp_path):
    (file := tmp_path / "partition.json").write_text(json.dumps(SPLIT))
    keys = {"partition.file": file, "partition.records_per_client": 1, "method.name": "fedavg"}
    list(inspect_benchmark(load_experiment("demo", keys), tmp_path))
    assert json.loads(file.read_text()) == SPLIT


def test_digits_are_in_scikit_learns_order_and_the_rest_is_tested(listing):
    x, y = load_digits(return_X_y=True)
    benchmark = load(listing([list(range(700)), list(range(700, 1500))]))
    x = x.astype(np.uint8)
    assert contents(benchmark.clients["client-1"]) == expected(x[700:1500], y[700:1500])
    assert contents(benchmark.test) == expected(x[1500:], y[1500:])


def test_shards_are_in_the_hubs_order(tmp_path, listing):
    x, y = images(12, (3, 32, 32))
    for name, rows in {"test": slice(9, 12), "train-0": slice(5), "train-1": slice(5, 9)}.items():
        write_parquet(tmp_path / "hub" / f"{name}.parquet", x[rows], y[rows])
    assert holds_split(load(listing(SPLIT), "cifar10", tmp_path / "hub"), x, y)
    with pytest.raises(InputError, match=r"'client-0' the index 9, .* 0 to 8\. A test set"):
        load(listing([[0, 9]]), "cifar10", tmp_path / "hub")


def test_drawn_writers_keep_their_places_in_the_file(writers):
    benchmark = load({"partition.kind": "natural", "partition.clients": 2}, "femnist", writers)
    x, y = images(60, (1, 28, 28))
    for name, rows in json.loads(benchmark.partition_json()).items():
        assert contents(benchmark.clients[name]) == expected(x[rows], y[rows])


def test_windows_are_in_the_order_of_the_files_roles(roles, listing):
    benchmark = load(listing([[2], [820]]), "shakespeare", roles)
    first, second = (windows(prose(900, role).replace('"', " "))[0] for role in "za")
    texts = ["".join(SYMBOLS[t] for t in contents(s)[0][0]) for s in benchmark.clients.values()]
    assert texts == [first[2], second[0]]


def test_own_arrays_and_images_are_in_their_files_order(tmp_path, listing):
    x, y = images(20, (3, 8, 8), classes=2)
    y = np.sort(y)
    np.savez(tmp_path / "set.npz", x=x, y=y)
    for row, image in enumerate(x):
        folder = tmp_path / "images" / ("test" if row in (9, 19) else "train") / str(y[row])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{row:02}.png").write_bytes(png(image))
    for path in ("set.npz", "images"):
        assert holds_split(load(listing(SPLIT), "files", tmp_path / path), x, y)


def test_a_skipped_row_keeps_its_place(tmp_path, listing):
    (folder := tmp_path / "tables").mkdir()
    rows = [f"{row + 0.5},{'' if row == 2 else row % 2}\n" for row in range(9)]
    for name, part in {"test": rows[1:4], "train-a": rows[:3], "train-b": rows[3:]}.items():
        (folder / f"{name}.csv").write_text("dose,label\n" + "".join(part))
    skip = {"data.unlabelled": "skip"}
    x = np.arange(9, dtype=np.float32) + 0.5
    assert holds_split(load(listing(SPLIT) | skip, "files", folder), x, np.arange(9) % 2)
    with pytest.raises(InputError, match="index 2, which is a row without a label"):
        load(listing([[1, 2]]) | skip, "files", folder)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({"a": [1, 2], "b": [2]}, "index 2 comes 2 times, in 'a' and 'b'"),
        ([[1, 1]], "index 1 comes 2 times"),
        ({"a": [1], "b": []}, "'b' needs a list of at least one index"),
        ([[-1]], "indices are integers from 0"),
        ([[True]], "indices are integers from 0"),
        ([[1797]], "from 0 to 1796"),
        ([list(range(1797))], "leaves no record to evaluate on"),
        ({"": [1]}, "printable"),
        ([], "must look like"),
        ('{"a": [1], "a": [2]}', "'a' twice"),
        ("[[1]", "not valid JSON"),
    ],
)
def test_mistakes_in_the_file_are_named(listing, clients, message):
    with pytest.raises(InputError, match=message):
        load(listing(clients))


def test_the_file_decides_the_kind_and_the_clients(listing, tmp_path):
    experiment = load_experiment("femnist", listing(SPLIT) | {"clients_per_round": 2})
    assert (experiment.partition.kind, experiment.partition.clients) == ("file", 2)
    assert load_experiment(experiment, {"partition.kind": "iid"}).partition.indices is None
    (tmp_path / "mine.toml").write_text('partition.file = "split.json"')
    assert load_experiment(tmp_path / "mine.toml").partition == experiment.partition
    with pytest.raises(InputError, match="has 2 clients"):
        load(listing(SPLIT) | {"partition.clients": 3})
    with pytest.raises(InputError, match=r"partition\.file applies only when"):
        load(listing(SPLIT) | {"partition.kind": "iid"})


def test_a_worker_gets_the_indices_and_opens_no_file(listing, tmp_path):
    order = np.random.default_rng(0).permutation(300_000).reshape(1000, -1)
    experiment = load_experiment("demo", listing(order.tolist()))
    sent = encode_experiment(experiment)
    assert len(sent) < limits.MESSAGE_BYTES / 4 and str(tmp_path) not in sent + to_toml(experiment)
    assert (
        list(unpack(decode_experiment(sent).partition.indices).values()) == np.sort(order).tolist()
    )
    with pytest.raises(InputError, match=r"needs partition\.file"):
        decode_experiment(json.dumps({"partition.file": str(tmp_path / "split.json")}))
