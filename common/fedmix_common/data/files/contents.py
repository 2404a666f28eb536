"""A data set in its own terms: names and stored units, before any schema is agreed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedmix_common.data.names import distinct, positions
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

Array = NDArray[Any]
BATCH_VALUES = 2**22


class Inputs(ABC):
    """The inputs of every record, read only when they are needed."""

    kind: Literal["image", "array", "text"]
    pixels = False

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape that suits these inputs when nothing else decides it."""

    @abstractmethod
    def batches(self, schema: DataSchema) -> Iterator[Array]:
        """Every input in order, laid out as `schema` says, or an InputError."""

    @abstractmethod
    def identities(self) -> Iterable[bytes]:
        """Bytes that tell each record from the others, whatever the experiment says."""

    @cached_property
    def hashes(self) -> Array:
        """16 bytes for each record. Repeats of one record get different hashes."""
        seen: dict[bytes, int] = {}
        hashes = bytearray()
        for identity in self.identities():
            digest = hashlib.sha256(identity).digest()[:16]
            seen[digest] = repeats = seen.get(digest, -1) + 1
            hashes += (
                hashlib.sha256(b"%s%d" % (digest, repeats)).digest()[:16] if repeats else digest
            )
        return np.frombuffer(hashes, dtype="V16")


@dataclass(frozen=True)
class Named:
    """A name for each record, such as its class, as indices into the distinct names."""

    names: tuple[str, ...]
    codes: Array

    @classmethod
    def of(cls, values: Iterable[object]) -> "Named":
        spellings: dict[object, int] = {}
        codes = np.fromiter((spellings.setdefault(v, len(spellings)) for v in values), np.int64)
        names = distinct(spellings)
        return cls(names, positions(spellings, names)[codes])

    def counts(self, rows: Array | slice = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.codes[rows], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))

    def among(self, known: Sequence[str]) -> Array:
        """Each record's index in `known`, or -1."""
        indices: Array = positions(self.names, known)[self.codes]
        return indices


@dataclass(frozen=True)
class Contents:
    inputs: Inputs
    labels: Named | None
    file_sizes: Sequence[int] | None  # how many records came from each file, if in that order
    owners: Named | None = None
    label_column: str | None = None
    is_test: Array | None = None  # only where the data has train and test parts
    source: str = "the data"  # for messages
    files: Sequence[str] = ()  # where the source is a folder

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def known_labels(self) -> Named:
        if self.labels is None:
            raise InputError(f"{self.source} has no labels.")
        return self.labels

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.inputs.hashes.tobytes())
        for named in (self.labels, self.owners):
            if named:
                digest.update(repr(named.names).encode() + named.codes.astype("<i8").tobytes())
        if self.is_test is not None:
            digest.update(self.is_test.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Request:
    """What a reader needs to know besides the files."""

    label: str | None = None
    group: str | None = None
    labelled: bool = True  # whether labels are needed; when they are not, they are not read
    schema: DataSchema | None = None  # of the finished run that the files are for

    @classmethod
    def of(cls, data: Data) -> "Request":
        return cls(data.label, data.group)
