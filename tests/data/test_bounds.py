"""The data behind two bounds that papers report: all records pooled, and personal accuracy."""

import numpy as np
import pytest

from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from support.federation import small
from support.public_sets import contents, prose, windows, write_leaf


def test_pooled_holds_exactly_the_dealt_records():
    dealt = load_benchmark(small(), None)
    pooled = load_benchmark(small({"method.name": "pooled"}), None)
    assert list(pooled.clients) == ["pooled"]
    assert contents(pooled.clients["pooled"]) == contents(*dealt.clients.values())
    assert (pooled.schema, pooled.partition_json()) == (dealt.schema, dealt.partition_json())


def test_pooled_beats_fedavg_on_the_skewed_demo(lab):
    def accuracy(method):
        experiment = load_experiment("demo", {"rounds": 2, "method.name": method})
        return list(lab.train(experiment, method).metrics)[-1].accuracy

    assert accuracy("pooled") > accuracy("fedavg") + 0.1


def test_personal_records_are_kept_out_of_training():
    plain, split, pooled = (
        load_benchmark(small(keys), None)
        for keys in ({}, {"personal.epochs": 0}, {"personal.epochs": 0, "method.name": "pooled"})
    )
    assert not plain.held_out and plain.fingerprint != split.fingerprint
    for name, subset in plain.clients.items():
        assert (len(split.clients[name]), len(split.held_out[name])) == (18, 5)
        assert contents(split.clients[name], split.held_out[name]) == contents(subset)
    assert contents(pooled.clients["pooled"]) == contents(*split.clients.values())
    assert contents(pooled.held_out["pooled"]) == contents(*split.held_out.values())
    with pytest.raises(InputError, match="No client has a record to hold out"):
        keys = {"personal.epochs": 0, "partition.kind": "iid", "partition.records_per_client": 1}
        load_benchmark(small(keys), None)


@pytest.mark.parametrize("kind", ["natural", "iid"])
def test_personal_text_overlaps_no_training_window(tmp_path, kind):
    write_leaf(tmp_path / "text.json", {name: windows(prose(1500, name)) for name in "ab"})
    keys = {"data.source": "shakespeare", "partition.kind": kind, "partition.clients": 2}
    benchmark = load_benchmark(load_experiment("demo", keys | {"personal.epochs": 1}), tmp_path)
    train, test = (
        np.concatenate([subset.rows for subset in side.values()])
        for side in (benchmark.clients, benchmark.held_out)
    )
    assert np.abs(train[:, None] - test).min() == 80


@pytest.mark.parametrize("method", ["fedavg", "pooled"])
def test_personal_accuracy_comes_in_the_last_round(lab, method):
    first, last = lab.train(small({"personal.epochs": 3, "method.name": method})).metrics
    assert first.personal_accuracy is None and last.personal_accuracy > 0.3
