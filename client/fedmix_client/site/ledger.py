"""What this site has released, kept so that it never releases anything different by accident.

An entry is found by its records, so it follows the data when files move or change a little.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from fedmix_client.means.centres import Centres
from fedmix_client.site.secret import locked_state
from fedmix_client.site.terms import NAMES_DELTA, NAMES_EPSILON, Grouping, Terms
from fedmix_common.data.description import SiteDescription
from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import StorageError
from fedmix_common.storage import state_dir, write_atomically

RELATED = 0.1  # of the smaller set; unrelated sets may share a few records, such as blank images
Level = Literal["noisy", "signed"]


class Opening(BaseModel):
    """A sum that held values of the entry, and that the site let be opened."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    what: str
    members: tuple[str, ...]  # their identities, sorted
    consent_id: str


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str
    generation: int  # how many releases of these records came before
    consent_id: str
    path: str | None
    digest: str
    terms: Terms
    description: SiteDescription
    spent_on_names: bool = False
    has_joined: bool = True  # until it has, nothing but the description has left
    described_by: str = ""  # the `consent_id` of the process that wrote the description
    grouping: Grouping | None = None
    layout: DataSchema | None = None  # of the means of groups, once there are any
    centres: dict[Level, DataSchema] = {}  # the layout of each level of centres that there is
    openings: tuple[Opening, ...] = ()

    def budget_for_means(self) -> tuple[float, float] | None:
        """The epsilon and delta that the names have left."""
        if not (budget := self.terms.budget):
            return None
        spent = self.spent_on_names
        return budget.epsilon * (1 - NAMES_EPSILON * spent), budget.delta * (
            1 - NAMES_DELTA * spent
        )


@dataclass(frozen=True)
class Match:
    entry: Entry
    overlap: float  # the share of the larger set of records that the other has too
    relabelled: float  # the share of the records in both whose label differs
    replaced: float  # the share of the entry's records that others have taken the place of


class Marks(NamedTuple):
    """A hash of each record's input, and one of its input and label together."""

    records: Array
    labelled: Array


def locked() -> AbstractContextManager[None]:
    return locked_state("ledger")


def matches(marks: Marks, path: str | None) -> list[Match]:
    """The entries about these records or this path, oldest first."""
    found, records = [], marks.records
    for file in _files():
        entry, tensors = _read(file, *Marks._fields)
        known, labelled = (tensor.numpy() for tensor in tensors)
        shared = int(np.isin(records, known).sum())
        if shared >= RELATED * min(len(records), len(known)) or (path and path == entry.path):
            relabelled = shared - int(np.isin(marks.labelled, labelled).sum())
            overlap = shared / max(len(records), len(known))
            replaced = (min(len(records), len(known)) - shared) / len(known)
            found.append(Match(entry, overlap, relabelled / max(1, shared), replaced))
    return sorted(found, key=lambda match: match.entry.generation)


def reread(entry: Entry) -> Entry:
    """The entry as it is now stored."""
    return _read(_file(entry))[0] if _file(entry).exists() else entry


def means_of(entry: Entry) -> Means:
    return Means(*_read(_file(entry), "x", "y")[1])


def centres_of(entry: Entry, level: Level) -> Centres:
    return Centres(*_read(_file(entry), *(f"{level}/{each.name}" for each in fields(Centres)))[1])


def held_out(entry: Entry, ranked: Array) -> Array:
    """The records that the entry keeps from training. `ranked` is all, in the secret's order."""
    with safe_open(_file(entry), "np") as stored:
        if "held_out" in stored.keys():  # noqa: SIM118
            return np.asarray(stored.get_tensor("held_out"))
        # Release 0.1.0 did not list them. It trained on the first in that order.
        return ranked[np.isin(ranked, stored.get_tensor("records"))][entry.description.records :]


def write(entry: Entry, marks: Marks, held_out: Array, added: Mapping[str, torch.Tensor]) -> None:
    """Store the entry. It keeps its releases, and the records that it was first made from."""
    tensors = {}
    if _file(entry).exists():
        marks = Marks(*map(np.union1d, marks, _read(_file(entry), *Marks._fields)[1]))
        tensors = load(_file(entry).read_bytes())
    tensors |= {name: torch.tensor(hashes) for name, hashes in marks._asdict().items()}
    tensors["held_out"] = torch.tensor(held_out)
    tensors |= {name: tensor.contiguous().clone() for name, tensor in added.items()}
    write_atomically(_file(entry), save(tensors, {"entry": entry.model_dump_json()}), secret=True)


def _file(entry: Entry) -> Path:
    return state_dir() / "ledger" / f"{entry.name}.safetensors"


def _files() -> Iterator[Path]:
    yield from sorted((state_dir() / "ledger").glob("*.safetensors"))


def _read(file: Path, *names: str) -> tuple[Entry, list[torch.Tensor]]:
    try:
        with safe_open(file, "pt") as stored:
            entry = Entry.model_validate_json(stored.metadata()["entry"])
            return entry, [stored.get_tensor(name).clone() for name in names]  # or it stays mapped
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"The ledger entry {file} is damaged or from a newer fedmix. Restore it from a backup. "
            "Deleting it lets this site make a second release of the same records."
        ) from error
