"""A site's means of groups in its own terms, and the same means in the terms of a run."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmix_client.means.averaging import average_groups
from fedmix_client.means.restating import restated
from fedmix_common.data.files.describing import tamed_blocks
from fedmix_common.data.names import positions
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import RefusedError
from fedmix_common.tasks import task_of

MAX_RELEASE_VALUES = 2**26


@dataclass(frozen=True)
class Release:
    """Means in stored units, by the names in `layout`. NaN stands for a withheld value."""

    layout: DataSchema
    means: Means

    def expressed(self, schema: DataSchema) -> Means:
        """The means as the run's model takes them. No record is read, so nothing new is told."""
        check_size(len(self.means), schema)
        x = restated(self.means.x, self.layout, schema)
        if schema.target:
            return Means(x, (self.means.y - schema.target[0]) / schema.target[1])
        places = torch.from_numpy(positions(self.layout.classes, schema.classes))
        y = torch.zeros(len(x), len(schema.classes))
        y.index_add_(1, places[places >= 0], self.means.y[:, places >= 0])
        return Means(x, y)


def exact_means(subset: Subset, groups: list[Tensor], layout: DataSchema, floor: int) -> Means:
    means = average_groups(subset, groups, layout)
    if len(layout.input_shape) > 1 or layout.kind == "text" or not groups:
        return means
    rows = subset.rows[torch.cat(groups)].numpy()
    starts = np.cumsum([0, *map(len, groups[:-1])])
    for columns, block in tamed_blocks(subset.records.x.numpy(), rows, floor):
        # Where cells are empty, a mean could rest on fewer records than its group has.
        counts = np.add.reduceat(~np.isnan(block), starts, dtype=np.int64)
        sums = np.add.reduceat(np.nan_to_num(block), starts)
        means.x[:, columns] = torch.from_numpy(sums / np.where(counts >= floor, counts, np.nan))
    return means


def check_size(groups: int, schema: DataSchema) -> None:
    classes = task_of(schema).outputs
    values = math.prod(schema.input_shape) * (classes if schema.kind == "text" else 1) + classes
    if groups * values > MAX_RELEASE_VALUES:
        raise RefusedError(
            f"{groups} means of {values} values are more than a site sends ({MAX_RELEASE_VALUES} "
            "values). The experiment needs a larger means.group_size or a smaller data.image_size."
        )
