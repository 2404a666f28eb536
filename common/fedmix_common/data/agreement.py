"""How sites agree on classes, columns and scaling: by name, never by position."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations

from fedmix_common.data.description import (
    MAX_INPUT_VALUES,
    ColumnDescription,
    Scale,
    SiteDescription,
)
from fedmix_common.data.names import absent, by_key, distinct, equal_numbers, key_of, listed, tidy
from fedmix_common.data.quantiles import (
    MAX_INPUTS,
    fits_model_to_data,
    normal_bins,
    pooled_quantiles,
)
from fedmix_common.data.schema import (
    PIXEL_BOUNDS,
    UNNAMED_INPUTS,
    UNNAMED_LABEL,
    Column,
    DataSchema,
)
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.data import MAX_CLASSES, Data

__all__ = ["SiteDescription", "agree"]

_Sites = Mapping[str, SiteDescription]
_CLIP = 20.0  # standard deviations; a mistyped 9999 must not make training diverge
_OTHER_DEPTH = 3  # a ratio of spreads; 14 bits in a 16-bit file make it 4


def agree(descriptions: _Sites, experiment: Experiment) -> DataSchema:
    sites = dict(sorted(descriptions.items()))
    schema = _layout_and_scales(sites, experiment)
    if not fits_model_to_data(experiment):
        return schema
    records = sum(site.records for site in sites.values())
    return schema.model_copy(update={"records": records, "quantiles": _quantiles(sites, schema)})


def _layout_and_scales(sites: _Sites, experiment: Experiment) -> DataSchema:
    data = experiment.data
    if not sites:
        raise InputError("No site has described its data.")
    _same(sites, "hold different kinds of data", lambda site: site.summary)
    _same(sites, "use different label columns", lambda site: repr(key_of(site.label or "")))
    first = next(iter(sites.values()))
    if others := [name for name, site in sites.items() if site.task != data.task]:
        raise InputError(f"The run is {data.task}, but {listed(others)} described another task.")
    target = _target(sites, data) if data.task == "regression" else None
    classes = () if target else _classes(sites, data)
    if first.kind == "text":
        return DataSchema(kind="text", input_shape=first.shape, classes=classes)

    bounds = input_bounds(first, data)
    columns, scales = _columns(sites, data)
    shape = (sum(column.width for column in columns),) if columns else _shape(sites, data)
    if not 0 < math.prod(shape) + sum(column.is_text for column in columns) <= MAX_INPUT_VALUES:
        raise InputError(f"An input has {math.prod(shape)} values; use 1 to {MAX_INPUT_VALUES}.")
    if not columns:
        # A grey site's single channel counts for each channel of a colour run.
        scaled = [site for site in sites.values() if site.scales]
        scales = [
            _pooled(((site.records, site.scales[axis % site.shape[0]]) for site in scaled), bounds)
            for axis in range(shape[0] if scaled else 1)
        ]
    is_tamed = experiment.is_sites_run and len(shape) == 1 and set(scales) != {(0.0, 1.0)}
    return DataSchema(
        kind=first.kind,
        input_shape=shape,
        classes=classes,
        mean=tuple(mean for mean, _ in scales),
        std=tuple(std for _, std in scales),
        bounds=bounds,
        columns=columns,
        label=first.label,
        clip=_CLIP if is_tamed else None,
        deep=_is_deep(sites),
        target=target,
        target_bounds=label_bounds(first, data),
    )


def declared_names(
    names: Sequence[str | int], key: str, spellings: str | None = None
) -> tuple[str, ...]:
    if len(distinct(names, spellings)) < len(names):
        raise InputError(f"{key} lists a name twice. If they differ, set data.spellings=different.")
    return tuple(tidy(name, spellings) for name in names)


def declared_bounds(data: Data, column: str = "") -> tuple[float, float] | None:
    pair = by_key(data.bounds).get(key_of(column)) if isinstance(data.bounds, dict) else data.bounds
    return (pair[0], pair[1]) if pair else None


def input_bounds(site: SiteDescription, data: Data) -> tuple[float, float] | None:
    if site.pixels:
        return PIXEL_BOUNDS
    return declared_bounds(data, "" if site.columns else UNNAMED_INPUTS)


def label_bounds(site: SiteDescription, data: Data) -> tuple[float, float] | None:
    """Only by name: one pair for all numbers was chosen for the inputs, and would cut the label."""
    is_named = site.task == "regression" and isinstance(data.bounds, dict)
    return declared_bounds(data, site.label or UNNAMED_LABEL) if is_named else None


def _target(sites: _Sites, data: Data) -> Scale:
    first = next(iter(sites.values()))
    known = [(site.records, site.target) for site in sites.values() if site.target]
    bounds = label_bounds(first, data)
    if not known and not bounds:
        raise InputError(
            "No site has enough records to tell the label's scale. Give the [LOWEST, HIGHEST] of "
            f"{first.label or UNNAMED_LABEL!r} in data.bounds."
        )
    return _pooled(known, bounds)


def _same(sites: _Sites, conflict: str, view: Callable[[SiteDescription], str]) -> None:
    holders = defaultdict(list)
    for name, site in sites.items():
        holders[view(site)].append(name)
    if len(holders) > 1:
        details = "; ".join(f"{value} at {listed(names)}" for value, names in holders.items())
        raise InputError(f"The sites {conflict}: {details}. Make their files alike.")


def _classes(sites: _Sites, data: Data) -> tuple[str, ...]:
    named = {name: site for name, site in sites.items() if site.classes}
    if any(site.kind == "text" for site in named.values()):
        _same(named, "use different symbols", lambda site: repr("".join(site.classes)))
        return next(iter(named.values())).classes
    if data.classes:
        classes = declared_names(data.classes, "data.classes", data.spellings)
        for name, site in named.items():
            if unknown := absent(site.classes, classes, data.spellings):
                raise InputError(
                    f"{name!r} has classes that data.classes lacks: {listed(unknown)}."
                )
    else:
        # One site's 0 and 1 next to another's cat and dog would become four classes.
        _same(
            named,
            "label their records differently (if that is right, list all in data.classes)",
            lambda site: "numbers" if "".join(site.classes).replace(".", "").isdigit() else "names",
        )
        classes = _united("The classes", (site.classes for site in named.values()), data)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"There are {len(classes)} classes; the limit is {MAX_CLASSES}.")
    if len(classes) < 2:
        raise InputError(
            f"Training needs two classes, but {listed(sites)} named {listed(classes) or 'none'}. "
            "A site keeps the names of its small classes to itself: list all in data.classes."
        )
    return classes


def _shape(sites: _Sites, data: Data) -> tuple[int, ...]:
    shapes = [site.shape for site in sites.values()]
    if not any(site.pixels for site in sites.values()):
        return shapes[0]
    channels, heights, widths = zip(*shapes, strict=True)
    height, width = statistics.median_high(heights), statistics.median_high(widths)
    return max(channels), data.image_size or height, data.image_size or width


def _is_deep(sites: _Sites) -> bool:
    """Dim 16-bit images are scaled by their statistics, which must then suit every site."""
    deep = {name: site for name, site in sites.items() if site.deep}
    if not deep:
        return False
    spreads = [site.scales[0][1] for site in deep.values() if site.scales]
    if not spreads:
        cause = "no statistics say by how much"
    elif others := [
        name
        for name, site in sites.items()
        if site.scales and site.scales[0][1] > _OTHER_DEPTH * max(spreads)
    ]:
        cause = f"those at {listed(others)} use far more"
    else:
        return True
    raise InputError(
        f"The 16-bit images at {listed(deep)} use only part of their range, and {cause}. "
        "Say how many bits they use, such as with --set data.bit_depth=12."
    )


def _columns(sites: _Sites, data: Data) -> tuple[tuple[Column, ...], list[Scale]]:
    found: dict[str, dict[str, ColumnDescription]] = defaultdict(dict)
    for name, site in sites.items():
        for column in site.columns:
            found[key_of(column.name)][name] = column
    ignored = {key_of(name) for name in data.ignore or ()}
    columns, scales = [], []
    for key in (key for key in found if key not in ignored):
        parts = found[key]
        name = max(part.name for part in parts.values())
        if lacking := sites.keys() - parts.keys():
            raise InputError(
                f"Column {name!r} is at {listed(parts)} but not at {listed(sorted(lacking))}. "
                "Give it the same name everywhere, or list it in data.ignore."
            )
        if any(part.kind == "text" for part in parts.values()):  # a small site cannot tell
            columns.append(Column(name=name, categories=(), text=0))
            continue
        categories = _categories(name, parts, data)
        bounds = declared_bounds(data, name) if categories is None else None
        columns.append(Column(name=name, categories=categories, bounds=bounds))
        known = [(sites[site].records, part.scale) for site, part in parts.items() if part.scale]
        scales += [_pooled(known, bounds)] if categories is None else [(0.0, 1.0)] * len(categories)
    return tuple(columns), scales


def _categories(
    name: str, parts: Mapping[str, ColumnDescription], data: Data
) -> tuple[str, ...] | None:
    if declared := by_key(data.categories).get(key_of(name)):
        return declared_names(declared, f"data.categories for {name!r}", data.spellings)
    numeric = [site for site, part in parts.items() if part.kind == "number"]
    textual = {site: part.categories for site, part in parts.items() if part.kind == "category"}
    if not textual:
        return None
    advice = "Write it the same way everywhere, or list its values in data.categories."
    if numeric:
        raise InputError(
            f"Column {name!r} holds numbers at {listed(numeric)} and text at {listed(textual)}. "
            + advice
        )
    for (one, ours), (other, theirs) in combinations(textual.items(), 2):
        if min(len(ours), len(theirs)) > 1 and not {*map(key_of, ours)} & {*map(key_of, theirs)}:
            raise InputError(
                f"Column {name!r} holds {listed(ours)} at {one!r} but {listed(theirs)} at "
                f"{other!r}. {advice}"
            )
    return _united(f"The values of column {name!r}", textual.values(), data)


def _united(what: str, lists: Iterable[Sequence[str]], data: Data) -> tuple[str, ...]:
    names = distinct((name for names in lists for name in names), data.spellings)
    if not data.spellings and (equal := equal_numbers(names)):
        raise InputError(
            f"{what} include {listed(equal)}. Say whether equal numbers are one value: "
            "--set data.spellings=same, or different."
        )
    return names


def _quantiles(sites: _Sites, schema: DataSchema) -> tuple[tuple[float, ...], ...]:
    numeric = set(schema.numeric_inputs)
    if not 0 < len(numeric) <= MAX_INPUTS:
        return ()
    inputs = range(schema.input_shape[0])
    keys = [key_of(name) for name, _ in schema.features] or [*map(str, inputs)]
    told = [(site.records, _bins(site)) for site in sites.values()]
    return tuple(
        pooled_quantiles((records, bins.get(key, ())) for records, bins in told)
        if index in numeric
        else ()
        for index, key in enumerate(keys)
    )


def _bins(site: SiteDescription) -> dict[str, Sequence[float]]:
    """By a column's key or an input's number. A site without bins counts as normal."""
    scales = {key_of(column.name): column.scale for column in site.columns} or {
        str(index): scale for index, scale in enumerate(site.scales)
    }
    if site.bins:
        return dict(zip(scales, site.bins, strict=False))
    return {key: normal_bins(*scale) for key, scale in scales.items() if scale}


def _pooled(parts: Iterable[tuple[int, Scale]], bounds: tuple[float, float] | None) -> Scale:
    """The mean and standard deviation of all sites' records together."""
    weighted = list(parts)
    if not weighted:
        return ((bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 4) if bounds else (0.0, 1.0)
    total = sum(count for count, _ in weighted)
    mean = math.fsum(count * scale[0] for count, scale in weighted) / total
    spread = math.fsum(count * (std**2 + (own - mean) ** 2) for count, (own, std) in weighted)
    std = math.sqrt(spread / total)
    # A constant has no spread but rounding error, which must not be magnified.
    return mean, std if std > max(1e-7 * abs(mean), 1e-30) else 1.0
