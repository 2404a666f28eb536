"""How sites agree on classes, columns and scaling: by name, never by position."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np

from fedmix_common.data.description import MAX_INPUT_VALUES, ColumnDescription, SiteDescription
from fedmix_common.data.moments import as_sums, from_sums, own_scales
from fedmix_common.data.names import absent, by_key, distinct, equal_numbers, key_of, listed, tidy
from fedmix_common.data.quantiles import fits_model_to_data
from fedmix_common.data.scaling import own_histograms, scaled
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

__all__ = ["SiteDescription", "agree", "agree_on_layout"]

_Sites = Mapping[str, SiteDescription]


def agree(descriptions: _Sites, experiment: Experiment) -> DataSchema:
    """For descriptions that are at hand, figures and all. A sites run adds those under masks."""
    layout, rng = agree_on_layout(descriptions, experiment), np.random.default_rng(0)
    sites = [site for _, site in sorted(descriptions.items())]
    totals = from_sums(np.sum([as_sums(s.records, own_scales(s, layout)) for s in sites], 0))
    histograms = [own_histograms(site, layout, experiment, totals, rng) for site in sites]
    return scaled(layout, experiment, totals, np.sum(histograms, 0))


def agree_on_layout(descriptions: _Sites, experiment: Experiment) -> DataSchema:
    """A schema that does not scale anything yet."""
    sites = dict(sorted(descriptions.items()))
    layout = _layout(sites, experiment)
    records = sum(site.records for site in sites.values())
    is_used = fits_model_to_data(experiment) or experiment.has_budget
    return layout.model_copy(update={"records": records} if is_used else {})


def _layout(sites: _Sites, experiment: Experiment) -> DataSchema:
    data = experiment.data
    if not sites:
        raise InputError("No site has described its data.")
    _same(sites, "hold different kinds of data", lambda site: site.summary)
    _same(sites, "use different label columns", lambda site: repr(key_of(site.label or "")))
    first = next(iter(sites.values()))
    if others := [name for name, site in sites.items() if site.task != data.task]:
        raise InputError(f"The run is {data.task}, but {listed(others)} described another task.")
    target = (0.0, 1.0) if data.task == "regression" else None
    classes = () if target else _classes(sites, data)
    if first.kind == "text":
        return DataSchema(kind="text", input_shape=first.shape, classes=classes)

    bounds = input_bounds(first, data)
    columns = _columns(sites, data)
    shape = (sum(column.width for column in columns),) if columns else _shape(sites, data)
    if not 0 < math.prod(shape) + sum(column.is_text for column in columns) <= MAX_INPUT_VALUES:
        raise InputError(f"An input has {math.prod(shape)} values; use 1 to {MAX_INPUT_VALUES}.")
    return DataSchema(
        kind=first.kind,
        input_shape=shape,
        classes=classes,
        mean=(0.0,),
        std=(1.0,),
        bounds=bounds,
        columns=columns,
        label=first.label,
        deep=any(site.deep for site in sites.values()),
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


def _columns(sites: _Sites, data: Data) -> tuple[Column, ...]:
    found: dict[str, dict[str, ColumnDescription]] = defaultdict(dict)
    for name, site in sites.items():
        for column in site.columns:
            found[key_of(column.name)][name] = column
    ignored = {key_of(name) for name in data.ignore or ()}
    columns = []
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
    return tuple(columns)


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
