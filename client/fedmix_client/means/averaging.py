"""Groups of records, and their mean inputs and labels."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.data.partitions import as_classes
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.tasks import Task, task_of

GroupSize = int | Literal["all"]
Grouping = Literal["random", "class"]
Encode = Callable[[Tensor], Tensor]

_VALUES_A_BATCH = 2**18


def draw_groups(
    labels: Tensor,
    group_size: GroupSize,
    grouping: Grouping,
    rng: np.random.Generator,
    floor: int = 1,
) -> list[Tensor]:
    """Disjoint groups that hold every position, or no group if there are fewer than `floor`.

    Leftover records join other groups, since a small last group would hide them less. None is left
    out: a site's statistics cover all its records, so subtracting the means would show the rest.
    """
    order = torch.from_numpy(rng.permutation(len(labels)))
    if len(order) < max(floor, 1):
        return []
    least = floor if group_size == "all" else max(group_size, floor)
    parts = [order]
    if grouping == "class":
        parts = _by_class(order, torch.from_numpy(as_classes(labels.numpy()))[order], least)
    if group_size == "all":
        return parts
    return [group for part in parts for group in part.tensor_split(max(1, len(part) // least))]


def _by_class(positions: Tensor, labels: Tensor, least: int) -> list[Tensor]:
    """Each class's positions. Classes of fewer than `least` share a part."""
    classes = [positions[labels == label] for label in labels.unique()]
    parts = [each for each in classes if len(each) >= least]
    if small := [each for each in classes if len(each) < least]:
        if parts and sum(map(len, small)) < least:
            small.insert(0, parts.pop())
        parts.append(torch.cat(small))
    return parts


def average_groups(
    subset: Subset, groups: list[Tensor], schema: DataSchema, encode: Encode | None = None
) -> Means:
    """Each group's mean model input, or the mean of what `encode` makes of those inputs."""
    then = encode or (
        frequencies(len(schema.classes)) if schema.kind == "text" else torch.as_tensor
    )
    mean_x, mean_y = average(subset, groups, task_of(schema), lambda x: then(schema.standardise(x)))
    return Means(mean_x.float(), mean_y.float())


def frequencies(symbols: int) -> Encode:
    return lambda tokens: functional.one_hot(tokens.long(), symbols)


def average(
    subset: Subset, groups: list[Tensor], task: Task, encode: Encode
) -> tuple[Tensor, Tensor]:
    stored = subset.records.x
    shape = encode(stored.new_zeros(1, *stored.shape[1:])).shape[1:]
    sum_x = torch.zeros(len(groups), *shape, dtype=torch.float64)
    sum_y = torch.zeros(len(groups), task.outputs, dtype=torch.float64)
    if not groups:
        return sum_x, sum_y
    sizes = torch.tensor([len(group) for group in groups])
    positions, order = torch.cat(groups).sort()  # read in stored order
    owners = torch.repeat_interleave(sizes)[order]
    batch = max(1, _VALUES_A_BATCH // max(shape.numel(), stored.shape[1:].numel(), task.outputs))
    for some, owner in zip(positions.split(batch), owners.split(batch), strict=True):
        records = subset.take(some)
        sum_x.index_add_(0, owner, encode(records.x).cpu().double())
        sum_y.index_add_(0, owner, task.encode(records.y).double())
    return sum_x.div_(sizes.view(-1, *[1] * len(shape))), sum_y.div_(sizes[:, None])
