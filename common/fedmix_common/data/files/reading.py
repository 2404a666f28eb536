"""Files in the terms of a schema that is already fixed: test sets, and inputs to predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.raw_dataset import RawDataset, Request
from fedmix_common.data.files.sources import DataSource, read_dataset
from fedmix_common.data.names import listed
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.data import READING_KEYS, Data
from fedmix_common.experiment.loading import flatten, from_keys


def read_labelled(source: DataSource | str, experiment: Experiment, schema: DataSchema) -> Subset:
    """The records at `source`; only its test part, if it has a train part too."""
    dataset = read_dataset(source, _request(experiment.data, schema, labelled=True))
    labels = dataset.known_labels
    y = labels.among(schema.classes)
    is_public = experiment.data.source not in ("files", "sites")
    if is_public and (y < 0).any() and all(map(str.isdecimal, labels.names)):
        # A public set's classes have a well-known order, so there a number can stand for a name.
        y = labels.among([str(index) for index in range(len(schema.classes))])
    rows = np.arange(len(y)) if dataset.is_test is None else np.flatnonzero(dataset.is_test)
    if len(unknown := np.unique(labels.codes[rows][y[rows] < 0])):
        raise InputError(
            f"{dataset.source} has classes that the run lacks: "
            f"{listed(labels.names[code] for code in unknown)}. It has {listed(schema.classes)}."
        )
    y = labels.targets(schema) if schema.target else y
    records = Records(torch.from_numpy(encode(dataset.inputs, schema)), torch.from_numpy(y))
    return Subset(records, torch.from_numpy(rows))


def read_unlabelled(
    source: DataSource | str, data: Data, schema: DataSchema
) -> tuple[RawDataset, Subset]:
    """Every input at `source`, in order. Labels are neither needed nor read."""
    dataset = read_dataset(source, _request(data, schema, labelled=False))
    x = torch.from_numpy(encode(dataset.inputs, schema))
    return dataset, Subset(Records(x, torch.zeros(len(x), dtype=torch.long)), torch.arange(len(x)))


def with_reading_keys(data: Data, settings: Mapping[str, Any]) -> Data:
    """`data` with a user's own word on how their files were saved."""
    settings = flatten(settings)
    if others := [key for key in settings if key not in READING_KEYS]:
        raise InputError(
            f"{listed(others)} cannot be set here. Only keys that say how a file was saved can: "
            f"{', '.join(READING_KEYS)}."
        )
    given = from_keys({"data.source": "sites", **settings}).data
    return data.model_copy(update=given.model_dump(exclude_unset=True, exclude={"source"}))


def _request(data: Data, schema: DataSchema, *, labelled: bool) -> Request:
    return Request(data, labelled, schema).changed(label=schema.label or data.label, group=None)
