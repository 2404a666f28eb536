"""What noisy steps cost, by Opacus's PRV accountant, which is imported only when it is asked.

Two data sets are neighbours if one has a record more than the other.
"""

import logging
import math
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fedmix_common.errors import InputError
from fedmix_common.experiment.learning import Train

_LEAST_NOISE, _MOST_NOISE = 0.3, 1e6  # below, the accountant's grid takes gigabytes
_UNSPENT = 0.005  # the share of a budget that the search may leave


class Steps(NamedTuple):
    """Sums with Gaussian noise. One that is released once is `Steps(noise, 1.0, 1)`."""

    noise: float  # its standard deviation, over the most that one record adds
    rate: float  # each record's chance to be in a step
    times: int


def sampling_of(train: Train, records: int) -> tuple[float, int]:
    """A client's rate, and its steps in a round. With two digits, many clients share a search."""
    batch_size = train.for_client(records).batch_size
    rate = min(1.0, float(f"{batch_size / records:.2g}"))
    return rate, train.steps or train.epochs * math.ceil(records / batch_size)


def epsilon_of(history: Iterable[Steps], delta: float) -> float:
    """An upper bound, for all of `history` together."""
    return _epsilon_of(_merged(history), delta)


def noise_for(
    epsilon: float, delta: float, rate: float, times: int, before: Iterable[Steps] = ()
) -> float:
    """About the least noise with which these steps, and those `before`, stay within the budget."""
    return _noise_for(epsilon, delta, rate, times, _merged(before))


def _merged(history: Iterable[Steps]) -> tuple[Steps, ...]:
    """Fewer entries cost less time. Unsampled Gaussian sums compose exactly into one."""
    times: dict[tuple[float, float], int] = {}
    precision = 0.0
    for noise, rate, count in history:
        if rate == 1:
            precision += count / noise**2
        elif count:
            times[noise, rate] = times.get((noise, rate), 0) + count
    merged = [Steps(noise, rate, count) for (noise, rate), count in sorted(times.items())]
    return (*merged, Steps(precision**-0.5, 1.0, 1)) if precision else tuple(merged)


@cache
def _epsilon_of(history: tuple[Steps, ...], delta: float) -> float:
    if not history:
        return 0.0
    accountant = _new_accountant()
    accountant.history = list(history)
    # It warns of the logarithm of 0 at a rate of 1, and of a rough bound that only sizes its grid.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            epsilon = float(accountant.get_epsilon(delta))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The privacy accountant cannot bound these steps at delta {delta:g}. Use a larger "
                f"delta, or fewer rounds. It says: {error}"
            ) from error
    return math.inf if math.isnan(epsilon) else max(epsilon, 0.0)


def _new_accountant() -> Any:
    # Importing Opacus gives the root logger a handler if it has none, and every line shows twice.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus.accountants import PRVAccountant
    finally:
        logging.root.removeHandler(placeholder)
    return PRVAccountant()


@cache
def _noise_for(
    epsilon: float, delta: float, rate: float, times: int, before: tuple[Steps, ...]
) -> float:
    """The secant method on logarithms, kept within a bracket: each try takes tenths of a second."""
    aim, low, high = epsilon * (1 - _UNSPENT / 2), _LEAST_NOISE, math.inf
    noise = max(1.0, 4 * rate * math.sqrt(times) / epsilon**0.85)
    slope, last = -1.2, None
    while noise <= _MOST_NOISE:
        spent = epsilon_of([*before, Steps(noise, rate, times)], delta)
        low, high = (noise, high) if spent > epsilon else (low, noise)
        if epsilon * (1 - _UNSPENT) <= spent <= epsilon or high <= low * 1.002:
            return high
        gap = math.log(min(max(spent / aim, 1e-3), 1e3))
        if last:
            slope = min(-1e-3, (gap - last[1]) / math.log(noise / last[0]))
        last = noise, gap
        noise *= math.exp(min(max(-gap / slope, -0.5), 2.0))
        if not low < noise < high:
            noise = math.sqrt(low * high)
    raise InputError(f"A budget of epsilon {epsilon:g} has nothing left for {times:,} more steps.")
