"""A user's files as a benchmark's training and test records, decoded once for all workers."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedmix_common.data.agreement import agree
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.cache import files_key, open_array, open_tensor
from fedmix_common.data.corpus import Corpus, Owners, listed_rows
from fedmix_common.data.description import SiteDescription
from fedmix_common.data.files.arrays import Arrays
from fedmix_common.data.files.describing import (
    measure,
    measure_label,
    outline,
    own_schema,
    with_scales,
)
from fedmix_common.data.files.encoding import encode, split_rows
from fedmix_common.data.files.listing import list_files
from fedmix_common.data.files.notices import cached_with_notices
from fedmix_common.data.files.raw_dataset import BATCH_VALUES, RawDataset, Request
from fedmix_common.data.files.scratch import require_space
from fedmix_common.data.files.sources import read_dataset, within_memory
from fedmix_common.data.holdout import around_listed
from fedmix_common.data.quantiles import exact_quantiles, fits_model_to_data
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.windows import WINDOW
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.indices import label_of
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import FindBackbone, no_backbone, on_backbone, wanted_by
from fedmix_common.seeds import random_for


def read_for_benchmark(
    experiment: Experiment,
    path: Path,
    find_backbone: FindBackbone = no_backbone,
    hardware: Hardware | None = None,
) -> Corpus:
    try:
        files = list_files(path) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    settings = experiment.data.model_dump_json(exclude={"path", "validation", "test_records"})
    listing = label_of(experiment.partition.indices or "")
    key = f"files/{experiment.partition_seed}/{listing}/{settings}/{files_key(files)}"
    read = cache(lambda: read_dataset(path, Request.of(experiment.data)))

    def survey(folder: Path) -> None:
        described = outline(read(), np.arange(len(read())), 1, experiment.data)
        (folder / "outline.json").write_text(described.model_dump_json())

    with within_memory(path):
        described = (cached_with_notices(f"outline/{key}", survey) / "outline.json").read_bytes()
        takes = wanted_by([SiteDescription.model_validate_json(described)], experiment)
        backbone = find_backbone(takes)
        key += "/quantiles" * fits_model_to_data(experiment)
        key += f"/{backbone!r}/{experiment.model.is_tuned}" if backbone else ""
        folder = cached_with_notices(
            key, lambda folder: _build(experiment, read(), backbone, hardware, folder)
        )
    facts = json.loads((folder / "facts.json").read_text())
    records = Records(open_tensor(folder / "x.npy"), open_tensor(folder / "y.npy"))
    schema = DataSchema.model_validate(facts["schema"])
    if experiment.means.epsilon is not None:
        schema.limits()
    owners = Owners(facts["owners"], open_array(folder / "owners.npy")) if facts["owners"] else None
    positions = open_array(folder / "positions.npy")
    train, test = records.take(slice(len(positions))), records.take(slice(len(positions), None))
    test_set = Subset(test, torch.arange(len(test)))
    return Corpus(
        schema, train, np.arange(len(train)), test_set, facts["digest"], positions, owners
    )


def public_on_backbone(
    corpus: Corpus, experiment: Experiment, backbone: Backbone, hardware: Hardware
) -> Corpus:
    if not corpus.schema.holds_pixels:
        raise InputError(
            f"A pretrained model needs 8-bit images, and {experiment.data.source} has none."
        )
    schema = on_backbone(corpus.schema, backbone, tuned=experiment.model.is_tuned)
    images = Arrays({experiment.data.source: corpus.records.x.numpy()}, "images")
    records = Records(torch.from_numpy(encode(images, schema, hardware)), corpus.records.y)
    test = corpus.test and Subset(records, corpus.test.rows)
    return replace(corpus, schema=schema, records=records, test=test, moments=None)


def _build(
    experiment: Experiment,
    dataset: RawDataset,
    backbone: Backbone | None,
    hardware: Hardware | None,
    folder: Path,
) -> None:
    data, path = experiment.data, Path(dataset.source)
    labels, owners = dataset.known_labels, dataset.owners
    if len(labels.names) == 1 and not data.classes:
        column = dataset.label_column
        advice = f" If the label is not column {column!r}, set data.label." if column else ""
        raise InputError(
            f"Training needs two classes, but {path} holds only {labels.names[0]!r}.{advice}"
        )
    order = random_for(experiment.partition_seed, "holdout").permutation(len(dataset))
    strata = (owners or labels).strata
    train, test = map(np.sort, split_rows(dataset, data.holdout, order, strata))
    positions = dataset.positions
    if packed := experiment.partition.indices:
        listed = np.concatenate(list(listed_rows(packed, positions).values()))
        gap = WINDOW if dataset.inputs.kind == "text" else 0
        train, test = around_listed(listed, train, test, gap)

    description = outline(dataset, train, 1, data)
    layout = own_schema(description, data)
    if not (backbone and description.pixels):  # it has scales of its own
        x = encode(dataset.inputs, layout, keep_missing=True)
        if description.kind != "text":
            description = with_scales(description, measure(x, train, 1))
    description = description.model_copy(update={"target": measure_label(labels, train, 1)})
    schema = agree({path.name: description}, experiment)
    if schema.quantiles:  # here the records are at hand, so nothing need be estimated
        quantiles = list(schema.quantiles)
        for ours, own in zip(schema.numeric_inputs, layout.numeric_inputs, strict=True):
            quantiles[ours] = exact_quantiles(x[train, own])
        schema = schema.model_copy(update={"quantiles": tuple(quantiles)})
    if schema.columns or backbone:
        schema = on_backbone(schema, backbone, tuned=experiment.model.is_tuned)
        x = encode(dataset.inputs, schema, hardware)

    rows = np.concatenate([train, test])
    require_space(x.nbytes)
    stored = np.lib.format.open_memmap(folder / "x.npy", "w+", x.dtype, (len(rows), *x.shape[1:]))
    step = max(1, BATCH_VALUES // x[0].size)
    for start in range(0, len(rows), step):
        stored[start : start + step] = x[rows[start : start + step]]
    stored.flush()
    np.save(folder / "y.npy", labels.targets(schema)[rows])
    np.save(folder / "positions.npy", positions[train])
    names: list[str] = []
    if owners:
        present, of_row = np.unique(
            np.array(owners.names, object)[owners.codes[train]], return_inverse=True
        )
        names = [str(name) for name in present]
        np.save(folder / "owners.npy", of_row)
    facts = {
        "schema": schema.model_dump(),
        "owners": names,
        "digest": f"{dataset.digest}/{experiment.partition_seed}/{len(train)}",
    }
    (folder / "facts.json").write_text(json.dumps(facts))
