"""A whole data set, before it is split between clients."""

from dataclasses import dataclass

import numpy as np

from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.indices import unpack


@dataclass(frozen=True)
class Decoded:
    """What a reader of a public set or of LEAF's JSON returns, in the order of its files."""

    x: np.ndarray  # uint8 images of (channels, height, width), float32 arrays, or uint8 tokens
    y: np.ndarray  # numbers or names
    is_test: np.ndarray
    owners: np.ndarray | None = None  # a name for each record
    positions: np.ndarray | None = None  # as in a Corpus, if the reader left records out

    @property
    def is_text(self) -> bool:
        return bool(self.x.dtype == np.uint8 and self.x.ndim == 2)


@dataclass(frozen=True)
class Owners:
    names: list[str]
    of_row: np.ndarray  # an index into `names` for each record

    def sizes(self, rows: np.ndarray) -> dict[str, int]:
        counts = np.bincount(self.of_row[rows], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))


@dataclass(frozen=True)
class Corpus:
    schema: DataSchema
    records: Records
    train: np.ndarray  # ascending rows of `records`
    test: Subset | None  # None if the set has no test records of its own
    digest: str  # a hash of the content, the same on any machine
    positions: np.ndarray  # each record's place among the source's training records, or -1
    owners: Owners | None = None
    # For images whose schema has no statistics yet: each record's sum of values and sum of
    # squares in each channel. Whole numbers add up exactly, and no worker rereads the pixels.
    moments: np.ndarray | None = None


def positions_of(is_training: np.ndarray) -> np.ndarray:
    return np.where(is_training, np.cumsum(is_training) - 1, -1)


def listed_rows(packed: str, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Each client's ascending rows, from the indices of a partition file."""
    count = int(positions.max()) + 1
    row_at = np.full(count, -1)
    row_at[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
    rows = {}
    for name, indices in unpack(packed).items():
        if max(indices) >= count:
            raise InputError(
                f"partition.file gives {name!r} the index {max(indices)}, but the training records "
                f"go from 0 to {count - 1}. A test set of the data's own is not counted, and no "
                "client may hold its records."
            )
        found = row_at[indices]
        if found.min() < 0:
            raise InputError(
                f"partition.file gives {name!r} the index {indices[found.argmin()]}, which is a "
                "row without a label. Remove that index."
            )
        rows[name] = np.sort(found)
    return rows
