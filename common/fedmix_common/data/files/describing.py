"""What there is to say about a data set, where nothing may rest on fewer than `floor` records."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np
from pydantic import ValidationError

from fedmix_common.data.agreement import declared_bounds, declared_names, input_bounds, label_bounds
from fedmix_common.data.description import (
    MAX_NAME_LENGTH,
    Bins,
    ColumnDescription,
    Scale,
    SiteDescription,
)
from fedmix_common.data.files.raw_dataset import BATCH_VALUES, Array, Labels, Numbers, RawDataset
from fedmix_common.data.names import by_key, key_of, listed
from fedmix_common.data.quantiles import MAX_BINS, MAX_INPUTS
from fedmix_common.data.schema import Column, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

if TYPE_CHECKING:
    from fedmix_common.data.files.tables import Table


def outline(dataset: RawDataset, train: Array, floor: int, data: Data) -> SiteDescription:
    """The layout, and the names that at least `floor` records hold. It has no scales yet."""
    inputs, counts = dataset.inputs, dataset.known_labels.counts()
    if overlong := [name for name in counts if len(name) > MAX_NAME_LENGTH]:
        raise InputError(
            f"{dataset.source}: the name of class {listed(overlong)} is past the limit of "
            f"{MAX_NAME_LENGTH} characters. Shorten it."
        )
    is_table = not inputs.shape
    try:
        return SiteDescription(
            kind=inputs.kind,
            shape=inputs.shape,
            pixels=inputs.pixels,
            deep=inputs.deep,
            photos=inputs.photos,
            records=len(train),
            classes=tuple(n for n in counts if counts[n] >= floor or inputs.kind == "text"),
            columns=tuple(_columns(cast("Table", inputs), train, floor, data) if is_table else ()),
            label=dataset.label_column if is_table else None,
            task=data.task,
        )
    except ValidationError as error:
        problem = error.errors()[0]
        where = " ".join(map(str, problem["loc"]))
        raise InputError(f"{dataset.source} is past a limit: {where} {problem['msg']}.") from None


def own_schema(site: SiteDescription, data: Data, *, declared: bool = False) -> DataSchema:
    """The data's own layout, in stored units. `declared` takes categories from the experiment."""
    columns = []
    for column in site.columns:
        if column.kind == "text":
            columns.append(Column(name=column.name, categories=(), text=0))
            continue
        categories = column.categories if column.kind == "category" else None
        if declared and categories is not None:
            values = by_key(data.categories).get(key_of(column.name))
            if not values:
                raise InputError(
                    f"Under a privacy budget a site names no categories. List the values of "
                    f"column {column.name!r} in data.categories in the experiment."
                )
            categories = declared_names(
                values, f"data.categories for {column.name!r}", data.spellings
            )
        bounds = declared_bounds(data, column.name)
        columns.append(Column(name=column.name, categories=categories, bounds=bounds))
    shape = site.shape or (sum(column.width for column in columns),)
    if site.pixels and data.image_size:
        shape = (shape[0], data.image_size, data.image_size)
    return DataSchema(
        kind=site.kind,
        input_shape=shape,
        classes=site.classes,
        mean=(0.0,),
        std=(1.0,),
        bounds=input_bounds(site, data),
        columns=tuple(columns),
        label=site.label,
        deep=site.deep,
        target=(0.0, 1.0) if site.task == "regression" else None,
        target_bounds=label_bounds(site, data),
    )


def measure(x: Array, rows: Array, floor: int) -> list[Scale | None]:
    """The mean and standard deviation of each entry of an input's first axis."""
    if x.ndim == 2:
        scales: list[Scale | None] = []
        for _, block in tamed_blocks(x, rows, floor):
            for column in block.T:
                present = column[~np.isnan(column)]
                enough = len(present) >= floor
                scales.append((float(present.mean()), float(present.std())) if enough else None)
        return scales
    origin = x[rows[0]].reshape(x.shape[1], -1).mean(1, dtype=np.float64)  # avoids cancellation
    sums = np.zeros((2, x.shape[1]))
    for some in np.array_split(np.sort(rows), len(rows) * x[0].size // 2**18 + 1):
        values = x[some].reshape(len(some), x.shape[1], x[0, 0].size) - origin[:, None]
        sums += values.sum((0, 2)), np.square(values).sum((0, 2))
    shift, squares = sums / (len(rows) * x[0, 0].size)
    pairs = zip(origin + shift, np.sqrt(np.maximum(squares - shift**2, 0)), strict=True)
    return [(float(mean), float(std)) if len(rows) >= floor else None for mean, std in pairs]


def measure_label(labels: Labels, rows: Array, floor: int) -> Scale | None:
    return measure(labels.values[:, None], rows, floor)[0] if isinstance(labels, Numbers) else None


def with_scales(site: SiteDescription, scales: list[Scale | None]) -> SiteDescription:
    """`scales` has one entry for each input of `own_schema(site)`."""
    if not site.columns:
        return site.model_copy(update={"scales": () if None in scales else tuple(scales)})
    columns, start = [], 0
    for column in site.columns:
        is_number = column.kind in ("number", "empty")
        columns.append(column.model_copy(update={"scale": scales[start] if is_number else None}))
        start += 1 if is_number else len(column.categories)
    return site.model_copy(update={"columns": tuple(columns)})


def with_bins(
    site: SiteDescription, layout: DataSchema, x: Array, rows: Array, floor: int
) -> SiteDescription:
    """Adds what the coordinator makes quantiles from. `x` is in `layout`, the site's own."""
    if not 0 < len(numeric := layout.numeric_inputs) <= MAX_INPUTS:
        return site
    found = (_bin_means(tamed(x[:, index], rows, floor), floor) for index in numeric)
    bins = [next(found) if column.kind in ("number", "empty") else () for column in site.columns]
    return site.model_copy(update={"bins": tuple(bins or found)})


def _bin_means(values: Array, floor: int) -> Bins:
    present = np.sort(values[~np.isnan(values)])
    if not (count := min(MAX_BINS, len(present) // floor)):
        return ()
    means = sorted(float(part.mean()) for part in np.array_split(present, count))
    spread = float(present.std())
    return tuple(_round(mean, spread, 3) for mean in means)


def tamed(values: Array, rows: Array, floor: int) -> Array:
    """One column's values at `rows`, as `tamed_blocks` gives them."""
    return next(tamed_blocks(values[:, None], rows, floor))[1][:, 0]


def tamed_blocks(x: Array, rows: Array, floor: int) -> Iterator[tuple[slice, Array]]:
    """Some columns at a time, with extreme values pulled in, since they would show in a mean.

    A value is extreme if it is over three interquartile ranges outside the quartiles, and fewer
    than `floor` values are as far out.
    """
    step = max(1, BATCH_VALUES // len(rows))
    for start in range(0, x.shape[1], step):
        columns = slice(start, start + step)
        block = x[rows, columns].astype(np.float64)
        if floor > 1:
            last = np.maximum(np.count_nonzero(~np.isnan(block), axis=0) - 1, 0)
            inset = np.minimum(floor - 1, last)
            ranks = np.stack([inset, last // 4, last - last // 4, last - inset])
            low, lower, upper, high = np.take_along_axis(np.sort(block, axis=0), ranks, 0)
            reach = 3 * (upper - lower)
            block = block.clip(np.minimum(low, lower - reach), np.maximum(high, upper + reach))
        yield columns, block


def rounded(scale: Scale | None) -> Scale | None:
    """Two digits of the spread are enough to scale by, and too few to subtract a record with."""
    return scale and (_round(scale[0], scale[1], 2), _round(scale[1], scale[1], 2))


def _round(value: float, spread: float, digits: int) -> float:
    return round(value, digits - 1 - math.floor(math.log10(spread))) if spread else value


def input_columns(table: "Table", data: Data) -> dict[str, str]:
    """Each input column's key, and whether it holds a number, a category, text or nothing."""
    return table.kinds(data)


def _columns(table: "Table", train: Array, floor: int, data: Data) -> Iterator[ColumnDescription]:
    kinds = input_columns(table, data)
    for key, kind in kinds.items():
        counts = table.texts(key).counts(train) if kind == "category" else {}
        common = [name for name, count in counts.items() if name and count >= floor]
        yield ColumnDescription.model_validate(
            {"name": table.names[key], "kind": kind, "categories": common}
        )
