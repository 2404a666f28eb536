"""A sweep file, and the cells that it stands for."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment, load_experiment, preset_names
from fedmix_common.experiment.loading import anchor_paths, flatten, read_toml
from fedmix_common.experiment.schema import conditions_on
from fedmix_common.experiment.section import Section
from fedmix_common.figures import IN_LABEL_UNITS, Metric

MAX_CELLS = 10_000
_PLAIN_NAME = r"\w[\w.,=+-]{0,99}"  # safe as a folder's name

Keys = dict[str, Any]


class SweepFile(Section):
    experiment: str = "demo"
    methods: dict[str, Keys] = Field(min_length=1)
    seeds: list[int] = Field([0], min_length=1)
    set: Keys = Field({})
    grid: Keys = Field({})
    settings: list[Keys] = Field([{}], min_length=1)
    metric: Metric | None = None
    target: float | None = Field(None, gt=0)
    last_rounds: int = Field(1, ge=1)

    @field_validator("methods", mode="before")
    @classmethod
    def _names_have_no_keys(cls, methods: object) -> object:
        if isinstance(methods, list) and all(isinstance(name, str) for name in methods):
            return {name: {} for name in methods}
        return methods


@dataclass(frozen=True)
class Cell:
    name: str  # its run folder, relative to the sweep's
    experiment: Experiment


@dataclass(frozen=True)
class Row:
    """One method at one setting, with a cell for each seed."""

    method: str
    setting: Keys  # the varied keys that apply to this method
    cells: list[Cell]


@dataclass(frozen=True)
class Sweep:
    rows: list[Row]
    target: float | None
    last_rounds: int
    metric: Metric | None = None  # by default the runs' headline

    @property
    def cells(self) -> list[Cell]:
        """Seed by seed, so that a part-finished sweep already compares every method."""
        by_seed = zip(*(row.cells for row in self.rows), strict=True)
        return [cell for cells in by_seed for cell in cells]


def load_sweep(path: Path, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """Read a sweep file, and validate the experiment of every cell."""
    overrides = dict(overrides or {})
    own = {key: overrides.pop(key) for key in SweepFile.model_fields if key in overrides}
    file = _validated(path, read_toml(path) | own)
    folder = path.parent
    source = file.experiment if file.experiment in preset_names() else folder / file.experiment
    shared = anchor_paths(flatten(file.set), folder)
    settings = _settings(file)
    for keys in (shared, overrides, *settings):
        _refuse_axes(keys, "seed", "method.name")

    rows: dict[str, Row] = {}
    for setting, (title, entry) in itertools.product(settings, file.methods.items()):
        label = _label(title)
        own_keys = anchor_paths({"method.name": title} | flatten(entry), folder)
        _refuse_axes(own_keys, "seed")
        method = own_keys["method.name"]
        varied = {
            key: value
            for key, value in _for_method(setting, method).items()
            if key not in own_keys and key not in overrides
        }
        keys = _for_method(shared, method) | anchor_paths(varied, folder) | own_keys
        keys |= _for_method(overrides, method)
        name = "/".join(filter(None, (label, _folder_name(varied))))
        if name in rows:  # a baseline that the setting does not touch runs once
            continue
        try:
            cells = [
                Cell(f"{name}/seed-{seed}", _experiment(source, keys | {"seed": seed}))
                for seed in file.seeds
            ]
        except InputError as error:
            raise InputError(f"{path}, cell {name}: {error}") from None
        rows[name] = Row(label, varied, cells)
    return Sweep(list(rows.values()), file.target, file.last_rounds, file.metric)


def _validated(path: Path, content: Keys) -> SweepFile:
    try:
        file = SweepFile.model_validate(content)
    except ValidationError as error:
        lines = [
            f"  {'.'.join(map(str, problem['loc']))}: "
            + (
                "Not a key of a sweep. An experiment's keys go under [set]."
                if problem["type"] == "extra_forbidden"
                else problem["msg"]
            )
            for problem in error.errors()
        ]
        raise InputError(f"{path} is not a valid sweep:\n" + "\n".join(lines)) from None
    if (file.target or 0) > 1 and file.metric not in IN_LABEL_UNITS:
        raise InputError(f"{path}, target: It should be less than or equal to 1, as in 0.9.")
    if len(set(file.seeds)) < len(file.seeds):
        raise InputError(f"{path} lists a seed twice.")
    labels = [_label(title) for title in file.methods]
    if len({label.casefold() for label in labels}) < len(labels):
        raise InputError(
            f"{path} has methods whose names are the same or differ only in case. Name their rows "
            'under [methods], as in first = { method.name = "mine.py:Mine" }.'
        )
    for label in labels:
        if label.endswith(".py"):
            raise InputError(f"{path} must name the class in {label}, as in {label}:Mine.")
        if not re.fullmatch(_PLAIN_NAME, label):
            raise InputError(
                f"The method {label!r} names a folder, so use letters, digits and - . + only."
            )
    return file


def _label(method: str) -> str:
    """A user's `FILE.py:CLASS` goes by its class."""
    return method.rpartition(".py:")[2]


def _settings(file: SweepFile) -> list[Keys]:
    """Each of `[[settings]]`, with every combination of `[grid]`."""
    grid = flatten(file.grid)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"In [grid], {key} takes a list of values. One value goes in [set].")
        if any(key in flatten(setting) for setting in file.settings):
            raise InputError(f"{key} is in both [grid] and [[settings]].")
    count = math.prod(map(len, (file.methods, file.seeds, file.settings, *grid.values())))
    if count > MAX_CELLS:
        raise InputError(f"The sweep has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    return [
        flatten(setting) | dict(zip(grid, values, strict=True))
        for setting in file.settings
        for values in itertools.product(*grid.values())
    ]


def _refuse_axes(keys: Keys, *axes: str) -> None:
    for key in axes:
        if key in keys:
            instead = "seeds" if key == "seed" else "methods"
            raise InputError(f"A sweep sets {key} itself. List its values in `{instead}`.")


def _for_method(keys: Keys, method: object) -> Keys:
    """Without the keys that have no meaning for `method`, such as a mean's size for FedAvg."""

    def applies(key: str) -> bool:
        return all(
            mark.allows(method) if mark.key == "method.name" else applies(mark.key)
            for mark in conditions_on(key)
        )

    return {key: value for key, value in keys.items() if applies(key)}


def _folder_name(setting: Keys) -> str:
    name = ",".join(f"{key}={value}" for key, value in sorted(setting.items()))
    if not name or re.fullmatch(_PLAIN_NAME, name):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:90] + f"-{digest}"


def _experiment(source: str | Path, keys: Keys) -> Experiment:
    experiment = load_experiment(source, keys)
    if experiment.is_sites_run:
        raise InputError("A sweep runs benchmarks. A sites run needs `fedmix server`.")
    return experiment
