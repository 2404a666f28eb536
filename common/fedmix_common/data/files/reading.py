"""Files in the terms of a schema that is already fixed: test sets, and inputs to predict."""

import numpy as np
import torch

from fedmix_common.data.files.contents import Contents, Request
from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.sources import DataSource, read_contents
from fedmix_common.data.names import listed
from fedmix_common.data.records import Records, Share
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment


def read_labelled(source: DataSource | str, experiment: Experiment, schema: DataSchema) -> Share:
    """The records at `source`; only its test part, if it has a train part too."""
    contents = read_contents(source, Request(schema.label or experiment.data.label, schema=schema))
    labels = contents.known_labels
    y = labels.among(schema.classes)
    is_public = experiment.data.source not in ("files", "sites")
    if is_public and (y < 0).any() and all(map(str.isdecimal, labels.names)):
        # A public set's classes have a well-known order, so there a number can stand for a name.
        y = labels.among([str(index) for index in range(len(schema.classes))])
    rows = np.arange(len(y)) if contents.is_test is None else np.flatnonzero(contents.is_test)
    if len(unknown := np.unique(labels.codes[rows][y[rows] < 0])):
        raise InputError(
            f"{contents.source} has classes that the run lacks: "
            f"{listed(labels.names[code] for code in unknown)}. It has {listed(schema.classes)}."
        )
    records = Records(torch.from_numpy(encode(contents, schema)), torch.from_numpy(y))
    return Share(records, torch.from_numpy(rows))


def read_unlabelled(source: DataSource | str, schema: DataSchema) -> tuple[Contents, Share]:
    """Every input at `source`, in order. Labels are neither needed nor read."""
    contents = read_contents(source, Request(labelled=False, schema=schema))
    x = torch.from_numpy(encode(contents, schema))
    return contents, Share(Records(x, torch.zeros(len(x), dtype=torch.long)), torch.arange(len(x)))
