"""A site's means in its own terms, and the same means in the terms of a run."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmix_client.means.averaging import average_groups
from fedmix_common.data.files.describing import tamed_blocks
from fedmix_common.data.names import key_of, positions
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import RefusedError
from fedmix_common.tasks import task_of

MAX_RELEASE_VALUES = 2**26
_LUMA = (0.299, 0.587, 0.114)  # as Pillow turns colour into grey


@dataclass(frozen=True)
class Release:
    """Means in stored units, by the names in `layout`. NaN stands for a withheld value."""

    layout: DataSchema
    means: Means

    def expressed(self, schema: DataSchema) -> Means:
        """The means as the run's model takes them. No record is read, so nothing new is told."""
        check_size(len(self.means), schema)
        x = self.means.x
        if schema.columns:
            x = _rearranged(x, _places(schema, self.layout))
        elif schema.holds_pixels:
            x = _resized(x, schema.input_shape)
        if schema.kind != "text":
            x = schema.model_copy(update={"clip": None}).standardise(x).nan_to_num(0.0)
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


def _places(schema: DataSchema, layout: DataSchema) -> np.ndarray:
    """Where each input of the run is among the site's, or -1."""
    ours, theirs = (
        [(key_of(name), value) for name, value in some.features] for some in (layout, schema)
    )
    exact = {feature: place for place, feature in enumerate(ours)}
    # A value that the run has as it is spelled, such as 038, stands for no other, such as 38.
    loose = {(key, v and key_of(v)): exact[key, v] for key, v in sorted(exact.keys() - set(theirs))}
    return np.array(
        [exact.get((key, v), loose.get((key, v and key_of(v)), -1)) for key, v in theirs], int
    )


def _rearranged(x: Tensor, places: np.ndarray) -> Tensor:
    # Position -1 is the added column of withheld values, which standardise to 0.
    return functional.pad(x, (0, 1), value=math.nan)[:, places]


def _resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[1] > shape[0]:
        x = (x * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if x.shape[2:] != shape[1:]:
        x = functional.interpolate(x, shape[1:], mode="bilinear", antialias=True)
    return x.expand(-1, *shape)
