"""Which records are kept out of training."""

import math
from collections.abc import Iterable

import numpy as np

from fedmix_common.data.schema import DataSchema

MAX_VALIDATION = 1000  # records of one client; more would only slow each round


def validation_share(wanted: float, schema: DataSchema, records: int) -> float:
    """A head's penalty keeps it from overfitting, so records do more good in training."""
    return min(wanted, max(0.05, 500 / records)) if schema.backbone else wanted


def hold_out(
    groups: Iterable[np.ndarray], share: float, gap: int = 0, *, round_up: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Training rows, and the last `share` of each group's. A group keeps one row to train on.

    Windows of text overlap, so there a test row must be `gap` past its group's training rows.
    """
    train, test = [], []
    for rows in groups:
        exact = (1 - share) * len(rows)
        kept = max(1, math.floor(round(exact, 6)) if round_up else round(exact))
        train.append(rows[:kept])
        test.append(rows[rows >= rows[kept - 1] + gap] if gap else rows[kept:])
    return np.concatenate(train), np.concatenate(test)


def apart_from(rows: np.ndarray, train: np.ndarray, gap: int) -> np.ndarray:
    """Those of `rows` that are not in `train`, which ascends, nor closer than `gap` to it."""
    reach = max(0, gap - 1)
    is_apart: np.ndarray = train.searchsorted(rows - reach) == train.searchsorted(
        rows + reach, "right"
    )
    return rows[is_apart.nonzero()]


def around_listed(
    listed: np.ndarray, train: np.ndarray, test: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray]:
    """The drawn holdout if a partition file keeps clear of it, or else the rows that it omits."""
    if np.isin(listed, train).all():
        return train, test
    listed = np.sort(listed)
    return listed, apart_from(np.union1d(train, test), listed, gap)
