"""The shapes in which data moves between readers, training and the coordinator."""

import json
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedmix_common.data.schema import DataSchema


@dataclass(frozen=True)
class Records:
    """Inputs as they are stored, which `DataSchema.standardise` turns into a model's inputs."""

    x: Tensor  # may be memory-mapped or a strided view, so index it rather than copy it
    y: Tensor  # class indices in int64, or for regression standardised numbers in float32

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Tensor | slice) -> "Records":
        return Records(self.x[rows], self.y[rows])


@dataclass(frozen=True)
class Subset:
    """Some rows of a larger set, such as one client's, without a copy of them."""

    records: Records
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: Tensor | slice) -> Records:
        return self.records.take(self.rows[positions])


@dataclass(frozen=True)
class Means:
    """One row a group: its mean model input and its mean one-hot label, in float32.

    For text, a mean input holds each position's token frequencies.
    """

    x: Tensor
    y: Tensor
    prior: Tensor | None = None  # of a pool: each class's share of the records behind it
    # Only of a pool of class centres:
    shares: Tensor | None = None  # each row's share of the records, and so of the draws
    spread: Tensor | None = None  # under rehearsal: a centre plus one of these is like a record
    spread_of: Tensor | None = None  # the row that each of those belongs to

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class Benchmark:
    """One data set, split between clients."""

    schema: DataSchema
    clients: dict[str, Subset]  # all are subsets of the same `Records`
    test: Subset
    validation: Subset  # of all clients, under `stopping.holdout`; nobody trains on them
    held_out: dict[str, Subset]  # each client's own test records, under `personal.epochs`
    fingerprint: str  # equal in two processes only if they hold the same records and split
    indices: dict[str, np.ndarray]  # what the partition deals, in the source's own order

    def partition_json(self) -> str:
        """As `partition.file` reads it, with one client a line."""
        lines = (f"{json.dumps(name)}: {part.tolist()}" for name, part in self.indices.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"
