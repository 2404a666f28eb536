"""What has been spent on a set of records, on disk. Nothing here ever takes a charge back.

Like a release, an account is found by its records or their path, so it follows files that move.
"""

import hashlib
import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedmix_client.site import ledger
from fedmix_client.site.terms import Budget
from fedmix_common.data.files.raw_dataset import Array, RawDataset
from fedmix_common.errors import StorageError
from fedmix_common.storage import state_dir, write_atomically

Part = Literal["training", "held-out"]


class Charge(BaseModel):
    """Sums with Gaussian noise, as in `accountant.Steps`, and what they cost besides."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    what: str
    part: Part = "training"
    split: str = ""  # within one, no record is in both parts
    noise: float
    rate: float = 1.0
    times: int = 1
    epsilon: float = 0.0
    delta: float = 0.0


class Account(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    paths: list[str] = []
    limit: Budget | None = None  # which holds in later runs, until the owner sets another
    charges: dict[str, Charge] = {}


class Accounts:
    """Those that these records are in: one, unless the data was put together from several sets."""

    def __init__(self, records: Array, path: str | None, *, dry: bool = False) -> None:
        self._records, self._path = records, path
        self._dry: Account | None = None
        with ledger.locked():
            self._names = self._find()
            if dry:
                self._dry = self._merged()

    def open(self) -> str:
        """Make sure that there is an account, and that it knows these records. Returns its name."""
        if self._dry:
            return ""
        with ledger.locked():
            self._names = self._find() or [secrets.token_hex(12)]
            for name in self._names:
                is_new = not _file(name).exists()
                known = self._records[:0] if is_new else _records_of(name)
                np.save(content := io.BytesIO(), np.union1d(known, self._records))
                write_atomically(_file(name, ".npy"), content.getvalue(), secret=True)
                account = Account() if is_new else _read(name)
                account.paths = sorted({*account.paths, *filter(None, [self._path])})
                _write(name, account)
        return self._names[0]

    def read(self) -> Account:
        with ledger.locked():
            return self._dry or self._merged()

    @contextmanager
    def changing(self) -> Iterator[Account]:
        """Other processes wait. The change is on disk when the block has ended without an error."""
        if self._dry:
            yield self._dry
            return
        with ledger.locked():
            account = self._merged()
            before = account.model_copy(deep=True)
            yield account
            for name in self._names if account != before else ():
                _write(name, account.model_copy(update={"paths": _read(name).paths}))

    def _find(self) -> list[str]:
        def is_related(name: str) -> bool:
            known = _records_of(name)
            shared = np.isin(self._records, known).sum()
            return bool(shared >= ledger.RELATED * min(len(known), len(self._records)))

        names = sorted(file.stem for file in _file("any").parent.glob("*.json"))
        return [name for name in names if self._path in _read(name).paths or is_related(name)]

    def _merged(self) -> Account:
        accounts, merged = [_read(name) for name in self._names], Account()
        for account in accounts:
            if limit := account.limit:
                merged.limit = limit.within(merged.limit or limit)
            for key, charge in account.charges.items():
                if charge.times >= merged.charges.get(key, charge).times:
                    merged.charges[key] = charge
        return merged


def stand_in_path(dataset: RawDataset) -> str:
    """For a Dataset. `data.layout` changes its records' hashes, and must not open a new account."""
    inputs, digest = dataset.inputs, hashlib.sha256(b"%d" % len(dataset))
    for record in islice(inputs.identities(), 32):
        values = np.frombuffer(record, np.uint8 if inputs.pixels else "<f4")
        digest.update(np.sort(values.astype("<f4")).tobytes())
    return f"Dataset {digest.hexdigest()}"


def _file(name: str, suffix: str = ".json") -> Path:
    return state_dir() / "ledger" / "budgets" / f"{name}{suffix}"


def _read(name: str) -> Account:
    with _reading(file := _file(name)):
        return Account.model_validate_json(file.read_bytes())


def _records_of(name: str) -> Array:
    with _reading(file := _file(name, ".npy")):
        return np.asarray(np.load(file))


def _write(name: str, account: Account) -> None:
    write_atomically(_file(name), account.model_dump_json(), secret=True)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError) as error:
        raise StorageError(
            f"The ledger's file {file} is damaged or from a newer fedmix. Restore it from a "
            "backup. Deleting it makes this site forget what it has spent."
        ) from error
