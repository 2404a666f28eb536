"""From an experiment to its clients' records and its test set."""

import hashlib
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from fedmix_common.data.corpus import Corpus, listed_rows
from fedmix_common.data.holdout import (
    MAX_VALIDATION,
    apart_from,
    around_listed,
    hold_out,
    validation_share,
)
from fedmix_common.data.names import listed as listed_names
from fedmix_common.data.partitions import as_classes, deal, draw_owners, grouped, thinned
from fedmix_common.data.public import read_public
from fedmix_common.data.quantiles import fits_model_to_data
from fedmix_common.data.records import Benchmark, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.indices import LONGEST_CLIENT_NAME
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import FindBackbone, no_backbone
from fedmix_common.seeds import random_for

log = logging.getLogger("fedmix")

_Rows = dict[str, np.ndarray]  # by client, ascending rows of a corpus


def load_benchmark(
    experiment: Experiment,
    path: Path | None,
    find_backbone: FindBackbone = no_backbone,
    hardware: Hardware | None = None,
) -> Benchmark:
    """Read and split the data at `path`, or download a public set if there is no path.

    `experiment.data.path` is never opened here: a worker takes paths only from its owner.
    """
    data, partition, seed = experiment.data, experiment.partition, experiment.partition_seed
    corpus = _read(experiment, path, find_backbone, hardware or Hardware())
    listed = _listed(corpus, experiment) if partition.kind == "file" else {}
    if partition.kind == "natural":
        corpus = _of_owners(corpus, _drawn_owners(corpus, experiment))
    elif listed and corpus.owners:
        sizes = corpus.owners.sizes(_joined(listed))
        corpus = _of_owners(corpus, {name for name, size in sizes.items() if size})
    if corpus.test is None:
        train, test = _split(corpus, data.holdout, random_for(seed, "holdout"))
        if listed:
            train, test = around_listed(_joined(listed), train, test, _gap(corpus))
        corpus = _with_split(corpus, train, test)
    if data.validation:
        random = random_for(seed, "validation")
        corpus = _with_split(corpus, *_split(corpus, data.validation, random))
    test_set = _test_set(corpus, experiment)
    if corpus.schema.kind != "text":  # most texts lack some symbol
        _warn_of_untested_classes(test_set, corpus.schema)

    dealt = _client_rows(corpus, experiment, listed)
    rows, own_tests = _personal_split(corpus, experiment, dealt)
    records = sum(map(len, rows.values()))
    rows, validation = _validation_split(corpus, experiment, rows)
    if experiment.method.name == "pooled":
        rows = {"pooled": _joined(rows)}
        own_tests = {"pooled": _joined(own_tests)} if own_tests else {}
    clients, held_out = _subsets(corpus, rows), _subsets(corpus, own_tests)
    schema = _with_statistics(corpus, _joined(rows))
    is_fitted = experiment.is_own_data and fits_model_to_data(experiment)
    if schema.backbone or is_fitted or experiment.has_budget:
        schema = schema.model_copy(update={"records": records})
    parts = [*clients.items(), ("", test_set), *held_out.items()]
    if experiment.stopping.holdout:
        parts.append(("validation", validation))
    fingerprint = _fingerprint(corpus.digest, schema, parts)
    indices = {name: np.sort(corpus.positions[part]) for name, part in dealt.items()}
    return Benchmark(schema, clients, test_set, validation, held_out, fingerprint, indices)


def _read(
    experiment: Experiment, path: Path | None, find_backbone: FindBackbone, hardware: Hardware
) -> Corpus:
    if experiment.is_sites_run:
        raise InputError("In a sites run each site brings its own records: give --data.")
    if path is not None and not path.exists():
        raise InputError(f"{path} does not exist. Check data.path, or a worker's --benchmark-data.")
    if experiment.data.source != "files":
        corpus = read_public(experiment, path)
        if backbone := find_backbone("images" if experiment.model.is_pretrained else None):
            from fedmix_common.data.files.splitting import public_on_backbone

            return public_on_backbone(corpus, experiment, backbone, hardware)
        return corpus
    if path is None:
        raise InputError(
            'data.source = "files" needs the files: set data.path, '
            "and give each worker its copy with --benchmark-data."
        )
    from fedmix_common.data.files import read_for_benchmark

    return read_for_benchmark(experiment, path, find_backbone, hardware)


def _listed(corpus: Corpus, experiment: Experiment) -> _Rows:
    partition = experiment.partition
    if partition.indices is None:
        raise InputError("partition.file has not been read. Pass it through load_experiment.")
    listed = listed_rows(partition.indices, corpus.positions)
    if len(listed) != partition.clients:
        raise InputError(
            f"partition.clients is {partition.clients}, but partition.file has {len(listed)} "
            "clients. Leave partition.clients out."
        )
    return listed


def _drawn_owners(corpus: Corpus, experiment: Experiment) -> set[str]:
    if corpus.owners is None:
        raise InputError(
            'partition.kind = "natural" needs to know who owns each record, and this data does '
            "not say. Choose iid, classes or dirichlet, or name a table's column in data.group."
        )
    sizes = corpus.owners.sizes(corpus.train)
    drawn = set(draw_owners(sizes, experiment.partition, experiment.partition_seed))
    if experiment.data.source == "files" and len(drawn) < len(sizes):
        log.warning("partition.clients keeps %d of the data's %d owners.", len(drawn), len(sizes))
    return drawn


def _of_owners(corpus: Corpus, names: set[str]) -> Corpus:
    owners, test = corpus.owners, corpus.test
    assert owners is not None
    # An owner without training records is in a test set that was split off by owner.
    kept = np.array([name in names or not n for name, n in owners.sizes(corpus.train).items()])
    if test is not None and test.records is corpus.records:
        test = Subset(test.records, test.rows[kept[owners.of_row[test.rows.numpy()]]])
    return replace(corpus, train=corpus.train[kept[owners.of_row[corpus.train]]], test=test)


def _gap(corpus: Corpus) -> int:
    """How far apart two rows must be to have nothing in common. Only windows of text overlap."""
    return corpus.schema.input_shape[0] if corpus.schema.kind == "text" else 0


def _split(corpus: Corpus, share: float, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Hold out `share` of each owner's training records, or else of each class's."""
    gap = _gap(corpus)
    strata = corpus.owners.of_row if corpus.owners else corpus.records.y.numpy()
    if corpus.schema.target and not corpus.owners:
        strata = np.zeros(len(strata))
    groups = grouped(strata[corpus.train])
    return hold_out((corpus.train[g if gap else random.permutation(g)] for g in groups), share, gap)


def _with_split(corpus: Corpus, train: np.ndarray, test: np.ndarray) -> Corpus:
    held_out = Subset(corpus.records, torch.from_numpy(np.sort(test)))
    return replace(corpus, train=np.sort(train), test=held_out)


def _test_set(corpus: Corpus, experiment: Experiment) -> Subset:
    test, limit = corpus.test, experiment.data.test_records
    if not test and experiment.partition.kind == "file" and not experiment.data.validation:
        raise InputError(
            "partition.file leaves no record to evaluate on, and the data has no test set of its "
            "own. Leave the test records out of the file."
        )
    if not test:
        key = "data.validation" if experiment.data.validation else "data.holdout"
        raise InputError(f"No record is left to evaluate on. Raise {key} or partition.clients.")
    if limit is None or limit >= len(test):
        return test
    random = random_for(experiment.partition_seed, "test records")
    return Subset(test.records, test.rows[np.sort(random.choice(len(test), limit, replace=False))])


def _warn_of_untested_classes(test: Subset, schema: DataSchema) -> None:
    tested = set(test.records.y[test.rows].tolist())
    if untested := [name for index, name in enumerate(schema.classes) if index not in tested]:
        log.warning(
            "No test record is of class %s, so the scores say nothing about it. "
            "Test on more records.",
            listed_names(untested),
        )


def _client_rows(corpus: Corpus, experiment: Experiment, listed: _Rows) -> _Rows:
    partition, labels = experiment.partition, as_classes(corpus.records.y.numpy())
    if listed:
        trains = np.bincount(corpus.train, minlength=len(labels)) > 0
        rows = {name: part[trains[part]] for name, part in listed.items()}
        if empty := [name for name, part in rows.items() if not len(part)]:
            raise InputError(f"data.validation takes every record of {empty[0]!r}. Lower it.")
    elif partition.kind == "natural" and (owners := corpus.owners):
        parts = [corpus.train[part] for part in grouped(owners.of_row[corpus.train])]
        rows = {_client_id(owners.names[owners.of_row[part[0]]]): part for part in parts}
    else:
        parts = deal(labels[corpus.train], partition, experiment.partition_seed)
        rows = {f"client-{index}": corpus.train[part] for index, part in enumerate(parts)}
    if limit := partition.records_per_client:
        for name, part in rows.items():
            if len(part) > limit:
                random = random_for(experiment.partition_seed, "records per client", client=name)
                rows[name] = part[thinned(labels[part], limit, random)]
    return rows


def _personal_split(corpus: Corpus, experiment: Experiment, dealt: _Rows) -> tuple[_Rows, _Rows]:
    """Each client's training rows, and the rows that score its own model, if it has any."""
    if experiment.personal.epochs is None:
        return dealt, {}
    gap, train, test = _gap(corpus), {}, {}
    for name, rows in dealt.items():
        random = random_for(experiment.partition_seed, "personal holdout", client=name)
        order = rows if gap else random.permutation(rows)
        train[name], test[name] = map(np.sort, hold_out([order], experiment.personal.holdout))
    trained = _joined(train)  # a window may also overlap another client's
    test = {name: apart_from(rows, trained, gap) for name, rows in test.items()}
    if not any(map(len, test.values())):
        raise InputError("No client has a record to hold out. Raise personal.holdout.")
    return train, {name: rows for name, rows in test.items() if len(rows)}


def _validation_split(corpus: Corpus, experiment: Experiment, dealt: _Rows) -> tuple[_Rows, Subset]:
    """Each client's training rows, and the records of all whose loss picks the best round."""
    if not (share := experiment.stopping.holdout):
        return dealt, Subset(corpus.records, torch.zeros(0, dtype=torch.long))
    share = validation_share(share, corpus.schema, sum(map(len, dealt.values())))
    gap, train, watched = _gap(corpus), {}, {}
    for name, rows in dealt.items():
        random = random_for(experiment.partition_seed, "stopping holdout", client=name)
        order = rows if gap else random.permutation(rows)
        parts = hold_out([order], min(share, MAX_VALIDATION / len(rows)), round_up=False)
        train[name], watched[name] = map(np.sort, parts)
    unseen = apart_from(_joined(watched), _joined(train), gap)
    return train, Subset(corpus.records, torch.from_numpy(unseen))


def _joined(rows: _Rows) -> np.ndarray:
    return np.sort(np.concatenate(list(rows.values())))


def _subsets(corpus: Corpus, rows: _Rows) -> dict[str, Subset]:
    return {name: Subset(corpus.records, torch.from_numpy(part)) for name, part in rows.items()}


def _client_id(owner: str) -> str:
    if owner.isprintable() and 0 < len(owner) <= LONGEST_CLIENT_NAME:
        return owner
    readable = "".join(filter(str.isprintable, owner))[: LONGEST_CLIENT_NAME - 13]
    return f"{readable}-{hashlib.sha256(ascii(owner).encode()).hexdigest()[:12]}"


def _with_statistics(corpus: Corpus, rows: np.ndarray) -> DataSchema:
    if corpus.moments is None:
        return corpus.schema
    count = len(rows) * math.prod(corpus.schema.input_shape[1:])
    channels = corpus.moments[rows].sum(axis=0).tolist()
    mean = [total / count for total, _ in channels]
    std = [math.sqrt(count * squares - total**2) / count or 1.0 for total, squares in channels]
    return corpus.schema.model_copy(update={"mean": tuple(mean), "std": tuple(std)})


def _fingerprint(digest: str, schema: DataSchema, parts: list[tuple[str, Subset]]) -> str:
    hashed = hashlib.sha256(f"{digest}/{schema.input_shape}/{schema.classes}".encode())
    hashed.update(schema.backbone.identity.encode() if schema.backbone else b"")
    for name, subset in parts:
        hashed.update(f"/{name}/{len(subset)}/".encode())
        hashed.update(subset.rows.numpy().astype("<i8").tobytes())
    return hashed.hexdigest()
