"""The parts of a run folder that can be read without importing torch."""

import json
import secrets
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from fedmix_common.errors import InputError, StorageError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.loading import flatten, from_keys, read_toml

FORMAT_VERSION = 1
INFO_FILE = "run.json"
EXPERIMENT_FILE = "experiment.toml"


class RunHeader(BaseModel):
    version: int = FORMAT_VERSION  # of the whole folder
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    state: Literal["unfinished", "finished", "diverged", "failed"] = "unfinished"
    error: str | None = None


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
    return from_keys(flatten(read_toml(folder / EXPERIMENT_FILE)))
