"""A whole data set, before it is split between clients."""

from dataclasses import dataclass

import numpy as np

from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema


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
    digest: str  # a hash of the content
    owners: Owners | None = None
    # For images whose schema has no statistics yet: each record's sum of values and sum of
    # squares in each channel. Whole numbers add up exactly, and no worker rereads the pixels.
    moments: np.ndarray | None = None
