"""The parts of a run folder that can be read without importing torch."""

import json
import secrets
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from fedmix_common.errors import InputError, StorageError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import with_choices
from fedmix_common.experiment.data import READING_KEYS
from fedmix_common.experiment.format_1 import from_stored_keys, with_format_1_defaults
from fedmix_common.experiment.loading import flatten, load_experiment, read_toml
from fedmix_server.storage.metrics import METRICS_FILE, MetricsLog

FORMAT_VERSION = 2
INFO_FILE = "run.json"
EXPERIMENT_FILE = "experiment.toml"
HEAD_FOLDER = "head"
_ADJUSTABLE = (
    "sites.quorum",
    "sites.deadline",
    "sites.same_units",
    "sites.compare",
    "stopping.patience",
)


class RunHeader(BaseModel):
    version: int = FORMAT_VERSION  # of the whole folder, when the run began
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    state: Literal["unfinished", "finished", "diverged", "failed"] = "unfinished"
    error: str | None = None
    chosen: list[str] = []  # the keys whose values came with the model that suits the data
    adopted: dict[str, float] = {}  # the keys of a privacy budget that its sites asked for


Header = TypeVar("Header", bound=RunHeader)


def read_header(folder: Path, kind: type[Header]) -> Header:
    path = folder / INFO_FILE
    if not path.exists():
        raise InputError(f"{folder} is not a run folder: it has no {INFO_FILE}.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > FORMAT_VERSION:
            raise StorageError(f"{folder} is from a newer fedmix. Upgrade to open it.")
        return kind.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        raise StorageError(f"{path} is damaged.") from None


def read_experiment(folder: Path) -> Experiment:
    return from_stored_keys(flatten(read_toml(folder / EXPERIMENT_FILE)))


def default_folder(experiment: Experiment | str | Path) -> Path:
    name = experiment.data.source if isinstance(experiment, Experiment) else Path(experiment).stem
    return Path("runs") / name


def as_stored(experiment: Experiment, folder: Path) -> Experiment:
    """The experiment under the defaults that the run in `folder` began with."""
    if not (folder / INFO_FILE).exists():
        return experiment
    header = read_header(folder, RunHeader)
    if header.adopted and experiment.is_sites_run and not experiment.has_budget:
        experiment = load_experiment(experiment, header.adopted)
    if not (folder / METRICS_FILE).exists():
        return experiment
    if header.version == 1:
        former = with_format_1_defaults(experiment)
        return experiment if differences(folder, former) else former
    stored, is_auto = read_experiment(folder), experiment.model.name == "auto"
    keys = {*experiment.open_keys(), *["model.name"] * is_auto}.intersection(header.chosen)
    return with_choices(experiment, {key: stored.value(key) for key in keys})


def has_format_1_defaults(experiment: Experiment, folder: Path) -> bool:
    is_changed = as_stored(experiment, folder) is not experiment
    return is_changed and read_header(folder, RunHeader).version == 1


def differences(folder: Path, wanted: Experiment) -> list[str]:
    """Those that keep `wanted` from going on where the run in `folder` stopped."""
    old, new = read_experiment(folder).resolved(), wanted.resolved()
    free = set(_ADJUSTABLE)
    # A run that stopped by itself has fewer rounds than it was allowed.
    done = (
        MetricsLog(folder / METRICS_FILE).count() if "stopping.patience" in old else old["rounds"]
    )
    if new["rounds"] >= done and wanted.train.schedule != "cosine" and not wanted.has_budget:
        free.add("rounds")
    if read_header(folder, RunHeader).version == 1:
        # Its files may now need a key to be read as before, which their fingerprint confirms.
        free |= {"data.label", *READING_KEYS} - old.keys()
    return [
        f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in free
    ]
