"""A data set in its own terms: names and stored units, before any schema is agreed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fedmix_common import limits
from fedmix_common.data.corpus import positions_of
from fedmix_common.data.names import distinct, positions, tidy
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data

Array = NDArray[Any]
BATCH_VALUES = 2**22


class Inputs(ABC):
    """The inputs of every record, read only when they are needed."""

    kind: Literal["image", "array", "text"]
    pixels = False

    @property
    def deep(self) -> bool:
        """Whether they are images with levels that 8 bits would lose."""
        return False

    @property
    def photos(self) -> bool:
        """Whether most are images that are not tiny."""
        return False

    @property
    def variant(self) -> str:
        """What sets their values apart from another reading of the same bytes, if anything.

        It changes the hashes, so that no run or release goes on with other values.
        """
        return ""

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
        variant = self.variant.encode()
        for identity in self.identities():
            digest = hashlib.sha256(variant + identity).digest()[:16]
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
    spellings: str | None = None
    unmerged: "Named | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, values: Iterable[object], spellings: str | None = None) -> "Named":
        seen: dict[object, int] = {}
        codes = np.fromiter((seen.setdefault(value, len(seen)) for value in values), np.int64)
        names = distinct(seen, spellings)
        unmerged = cls(tuple(tidy(value, spellings) for value in seen), codes, spellings)
        return cls(names, positions(seen, names, spellings)[codes], spellings, unmerged)

    @property
    def as_written(self) -> "Named":
        """With each record's own spelling, which no other record has had a say in."""
        return self.unmerged or self

    @property
    def strata(self) -> Array:
        """Records with the same value here are held out in equal shares."""
        return self.codes

    def take(self, rows: Array | slice) -> "Named":
        unmerged = self.unmerged and self.unmerged.take(rows)
        return replace(self, codes=self.codes[rows], unmerged=unmerged)

    def counts(self, rows: Array | slice = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.codes[rows], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))

    def among(self, known: Sequence[str]) -> Array:
        """Each record's index in `known`, or -1."""
        indices: Array = positions(self.names, known, self.spellings)[self.codes]
        return indices

    def targets(self, schema: DataSchema) -> Array:
        return self.among(schema.classes)


@dataclass(frozen=True)
class Numbers:
    """A number for each record: the labels of regression. They have no class to name or hide."""

    values: Array  # float64
    names: ClassVar[tuple[str, ...]] = ()

    @property
    def codes(self) -> Array:
        """Integers that are equal where the numbers are."""
        return (self.values + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0

    @property
    def strata(self) -> Array:
        return np.zeros(len(self.values), np.int64)

    def take(self, rows: Array | slice) -> "Numbers":
        return Numbers(self.values[rows])

    def counts(self) -> dict[str, int]:
        return {}

    def among(self, known: Sequence[str]) -> Array:
        """As if all records were of one known class."""
        return self.strata

    def targets(self, schema: DataSchema) -> Array:
        assert schema.target
        mean, std = schema.target
        return ((self.values - mean) / std).astype(np.float32)


Labels = Named | Numbers


@dataclass(frozen=True)
class RawDataset:
    inputs: Inputs
    labels: Labels | None
    file_sizes: Sequence[int] | None  # how many records came from each file, if in that order
    owners: Named | None = None
    label_column: str | None = None
    is_test: Array | None = None  # only where the data has train and test parts
    source: str = "the data"  # for messages
    files: Sequence[str] = ()  # where the source is a folder
    label_files: Sequence[Path] = ()  # tables that gave images their labels
    labelled_rows: Sequence[Array] = ()  # of each table, which of its rows became records

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def known_labels(self) -> Labels:
        if self.labels is None:
            raise InputError(f"{self.source} has no labels.")
        return self.labels

    @property
    def positions(self) -> Array:
        """Each record's place among the training records, or -1. A skipped row keeps its place."""
        is_training = np.ones(len(self), bool) if self.is_test is None else ~self.is_test
        positions, tables = positions_of(is_training), self.labelled_rows
        if tables:
            firsts = np.cumsum([0, *(rows.sum() for rows in tables[:-1])])
            training_tables = list(compress(tables, is_training[firsts]))
            positions[is_training] = np.flatnonzero(np.concatenate(training_tables))
        return positions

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

    data: Data
    labelled: bool = True  # whether labels are needed; when they are not, they are not read
    schema: DataSchema | None = None  # of the finished run that the files are for

    @classmethod
    def of(cls, data: Data) -> "Request":
        return cls(data)

    def changed(self, **keys: object) -> "Request":
        return replace(self, data=self.data.model_copy(update=keys))

    @property
    def is_regression(self) -> bool:
        return self.data.task == "regression"

    @property
    def classes(self) -> Sequence[str]:
        """Those that are known in advance."""
        return self.schema.classes if self.schema else [*map(str, self.data.classes or ())]


def check_records(source: object, count: int) -> None:
    if count > limits.SITE_RECORDS:
        raise InputError(f"{source} has {count:,} records; the limit is {limits.SITE_RECORDS:,}.")
