"""A user's files as a benchmark's training and test records, decoded once for all workers."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmix_common.data.agreement import agree
from fedmix_common.data.cache import files_key, open_array, open_tensor
from fedmix_common.data.files.describing import measure, outline, own_schema, with_scales
from fedmix_common.data.files.encoding import encode, split_rows
from fedmix_common.data.files.listing import list_files
from fedmix_common.data.files.notices import cached_with_notices
from fedmix_common.data.files.raw_dataset import BATCH_VALUES, Request
from fedmix_common.data.files.scratch import require_space
from fedmix_common.data.files.sources import read_dataset, within_memory
from fedmix_common.data.records import Records
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.seeds import random_for


@dataclass(frozen=True)
class SplitFiles:
    schema: DataSchema
    train: Records
    test: Records
    owners: np.ndarray | None  # each training record's owner, by name
    digest: str  # of the content and its split, the same on any machine


def read_for_benchmark(experiment: Experiment, path: Path) -> SplitFiles:
    try:
        files = list_files(path) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    settings = experiment.data.model_dump_json(exclude={"path", "validation", "test_records"})
    key = f"files/{experiment.seed}/{settings}/{files_key(files)}"
    with within_memory(path):
        folder = cached_with_notices(key, lambda folder: _build(experiment, path, folder))
    facts = json.loads((folder / "facts.json").read_text())
    records = Records(open_tensor(folder / "x.npy"), open_tensor(folder / "y.npy"))
    schema = DataSchema.model_validate(facts["schema"])
    if experiment.means.epsilon is not None:
        schema.limits()
    owners = None
    if facts["owners"]:
        owners = np.array(facts["owners"], object)[open_array(folder / "owners.npy")]
    train, test = slice(facts["train"]), slice(facts["train"], None)
    return SplitFiles(schema, records.take(train), records.take(test), owners, facts["digest"])


def _build(experiment: Experiment, path: Path, folder: Path) -> None:
    data = experiment.data
    contents = read_dataset(path, Request.of(data))
    labels, owners = contents.known_labels, contents.owners
    if len(labels.names) < 2 and not data.classes:
        column = contents.label_column
        advice = f" If the label is not column {column!r}, set data.label." if column else ""
        raise InputError(
            f"Training needs two classes, but {path} holds only {labels.names[0]!r}.{advice}"
        )
    order = random_for(experiment.seed, "holdout").permutation(len(contents))
    train, test = map(np.sort, split_rows(contents, data.holdout, order, (owners or labels).codes))

    description = outline(contents, train, 1, data)
    x = encode(contents, own_schema(description, data), keep_missing=True)
    if description.kind != "text":
        description = with_scales(description, measure(x, train, 1))
    schema = agree({path.name: description}, experiment)
    if schema.columns:
        x = encode(contents, schema)

    rows = np.concatenate([train, test])
    require_space(x.nbytes)
    stored = np.lib.format.open_memmap(folder / "x.npy", "w+", x.dtype, (len(rows), *x.shape[1:]))
    step = max(1, BATCH_VALUES // x[0].size)
    for start in range(0, len(rows), step):
        stored[start : start + step] = x[rows[start : start + step]]
    stored.flush()
    np.save(folder / "y.npy", labels.among(schema.classes)[rows])
    if owners:
        np.save(folder / "owners.npy", owners.codes[train])
    facts = {
        "schema": schema.model_dump(),
        "train": len(train),
        "owners": owners and owners.names,
        "digest": f"{contents.digest}/{experiment.seed}/{len(train)}",
    }
    (folder / "facts.json").write_text(json.dumps(facts))
