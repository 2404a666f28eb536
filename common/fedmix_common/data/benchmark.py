"""From an experiment to its clients' records and its test set."""

import hashlib
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from fedmix_common.data.corpus import Corpus, Owners
from fedmix_common.data.partitions import deal, draw_owners, grouped, thinned
from fedmix_common.data.public import read_public
from fedmix_common.data.records import Benchmark, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.windows import clear_of
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.seeds import random_for

log = logging.getLogger("fedmix")

_LONGEST_ID = 64


def load_benchmark(experiment: Experiment, path: Path | None) -> Benchmark:
    """Read and split the data at `path`, or download a public set if there is no path.

    `experiment.data.path` is never opened here: a worker takes paths only from its owner.
    """
    data, seed = experiment.data, experiment.seed
    corpus = _read(experiment, path)
    if experiment.partition.kind == "natural":
        corpus = _with_drawn_owners(corpus, experiment)
    if corpus.test is None:
        corpus = _held_out(corpus, data.holdout, random_for(seed, "holdout"))
    if data.validation:
        corpus = _held_out(corpus, data.validation, random_for(seed, "validation"))
    test = _test_set(corpus, experiment)
    rows = _client_rows(corpus, experiment)
    schema = _with_statistics(corpus, np.concatenate(list(rows.values())))
    clients = {name: Subset(corpus.records, torch.from_numpy(part)) for name, part in rows.items()}
    return Benchmark(schema, clients, test, {}, _fingerprint(corpus.digest, schema, clients, test))


def _read(experiment: Experiment, path: Path | None) -> Corpus:
    if experiment.is_sites_run:
        raise InputError("In a sites run each site brings its own records: give --data.")
    if path is not None and not path.exists():
        raise InputError(f"{path} does not exist. Check data.path, or a worker's --benchmark-data.")
    if experiment.data.source != "files":
        return read_public(experiment, path)
    if path is None:
        raise InputError(
            'data.source = "files" needs the files: set data.path, '
            "and give each worker its copy with --benchmark-data."
        )
    from fedmix_common.data.files import read_for_benchmark

    files = read_for_benchmark(experiment, path)
    owners = None
    if files.owners is not None:
        names, of_row = np.unique(files.owners, return_inverse=True)
        owners = Owners([str(name) for name in names], of_row)
    test = Subset(files.test, torch.arange(len(files.test)))
    train = np.arange(len(files.train))
    return Corpus(files.schema, files.train, train, test, files.digest, owners)


def _with_drawn_owners(corpus: Corpus, experiment: Experiment) -> Corpus:
    owners, test = corpus.owners, corpus.test
    if owners is None:
        raise InputError(
            'partition.kind = "natural" needs to know who owns each record, and this data does '
            "not say. Choose iid, classes or dirichlet, or name a table's column in data.group."
        )
    sizes = owners.sizes(corpus.train)
    drawn = set(draw_owners(sizes, experiment.partition, experiment.seed))
    # An owner without training records is in a test set that was split off by owner.
    kept = np.array([name in drawn or not size for name, size in sizes.items()])
    if experiment.data.source == "files" and not kept.all():
        log.warning("partition.clients keeps %d of the data's %d owners.", len(drawn), len(sizes))
    if test is not None and test.records is corpus.records:
        test = Subset(test.records, test.rows[kept[owners.of_row[test.rows.numpy()]]])
    return replace(corpus, train=corpus.train[kept[owners.of_row[corpus.train]]], test=test)


def _held_out(corpus: Corpus, share: float, random: Generator) -> Corpus:
    """Make `share` of each owner's training records, or else of each class's, the test set."""
    is_text = corpus.schema.kind == "text"
    if corpus.owners is not None:
        groups = corpus.owners.of_row[corpus.train]
    else:
        groups = np.zeros_like(corpus.train) if is_text else corpus.records.y.numpy()[corpus.train]
    train, test = [], []
    for members in grouped(groups):
        rows = corpus.train[members if is_text else random.permutation(members)]
        kept = max(1, math.floor(round((1 - share) * len(rows), 6)))
        train.append(rows[:kept])
        if is_text:
            test.append(rows[clear_of(rows, rows[kept - 1], corpus.schema.input_shape[0])])
        else:
            test.append(rows[kept:])
    held_out = Subset(corpus.records, torch.from_numpy(np.sort(np.concatenate(test))))
    return replace(corpus, train=np.sort(np.concatenate(train)), test=held_out)


def _test_set(corpus: Corpus, experiment: Experiment) -> Subset:
    test, limit = corpus.test, experiment.data.test_records
    if not test:
        key = "data.validation" if experiment.data.validation else "data.holdout"
        raise InputError(f"No record is left to evaluate on. Raise {key} or partition.clients.")
    if limit is None or limit >= len(test):
        return test
    drawn = random_for(experiment.seed, "test records").choice(len(test), limit, replace=False)
    return Subset(test.records, test.rows[np.sort(drawn)])


def _client_rows(corpus: Corpus, experiment: Experiment) -> dict[str, np.ndarray]:
    partition, labels = experiment.partition, corpus.records.y.numpy()
    if partition.kind == "natural" and (owners := corpus.owners):
        parts = [corpus.train[part] for part in grouped(owners.of_row[corpus.train])]
        rows = {_client_id(owners.names[owners.of_row[part[0]]]): part for part in parts}
    else:
        parts = deal(labels[corpus.train], partition, experiment.seed)
        rows = {f"client-{index}": corpus.train[part] for index, part in enumerate(parts)}
    if limit := partition.records_per_client:
        for name, part in rows.items():
            if len(part) > limit:
                random = random_for(experiment.seed, "records per client", client=name)
                rows[name] = part[thinned(labels[part], limit, random)]
    return rows


def _client_id(owner: str) -> str:
    if owner.isprintable() and 0 < len(owner) <= _LONGEST_ID:
        return owner
    readable = "".join(filter(str.isprintable, owner))[: _LONGEST_ID - 13]
    return f"{readable}-{hashlib.sha256(ascii(owner).encode()).hexdigest()[:12]}"


def _with_statistics(corpus: Corpus, rows: np.ndarray) -> DataSchema:
    if corpus.moments is None:
        return corpus.schema
    count = len(rows) * math.prod(corpus.schema.input_shape[1:])
    channels = corpus.moments[rows].sum(axis=0).tolist()
    mean = [total / count for total, _ in channels]
    std = [math.sqrt(count * squares - total**2) / count or 1.0 for total, squares in channels]
    return corpus.schema.model_copy(update={"mean": tuple(mean), "std": tuple(std)})


def _fingerprint(digest: str, schema: DataSchema, clients: dict[str, Subset], test: Subset) -> str:
    hashed = hashlib.sha256(f"{digest}/{schema.input_shape}/{schema.classes}".encode())
    for name, share in [*clients.items(), ("", test)]:
        hashed.update(f"/{name}/{len(share)}/".encode())
        hashed.update(share.rows.numpy().astype("<i8").tobytes())
    return hashed.hexdigest()
