"""Notices that a site's numbers look as if they were in other units than the other sites'."""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fedmix_common.data.description import Scale
from fedmix_common.data.names import key_of
from fedmix_common.experiment import Experiment

_STOP, _WARN = 10.0, 2.0  # factors
_SLACK = 0.8  # a sample's figures may fall this far short of the true factor
_FAR_APART = 100  # standard deviations between means, as of Celsius and Kelvin


@dataclass(frozen=True)
class Gap:
    """Between a site and the others. It tells of the site's figures, so it is for the owner."""

    place: int
    column: str
    factor: float | None  # None if the values are shifted, and not scaled
    is_larger: bool = False

    @property
    def is_wide(self) -> bool:
        return not self.factor or self.factor >= _SLACK * _STOP

    def __str__(self) -> str:
        if not self.factor:
            return f"{self.column!r} here is far from its values at the other sites"
        times = f"about {float(f'{self.factor:.1g}'):,.0f} times as large"
        if self.is_larger:
            return f"{self.column!r} here is {times} as at the other sites"
        return f"{self.column!r} at the other sites is {times} as here"


def gaps_between(
    names: Sequence[str],
    own: Sequence[Scale | None],
    others: Sequence[Scale | None],
    experiment: Experiment,
) -> Iterator[Gap]:
    if (accepted := experiment.sites.same_units or []) is True:
        return
    keys = set(map(key_of, accepted))
    for place, (name, ours, theirs) in enumerate(zip(names, own, others, strict=True)):
        if not (ours and ours[1] and theirs and theirs[1]) or key_of(name) in keys:
            continue
        small, large = sorted((ours, theirs), key=lambda scale: scale[1])
        factor = _factor(small, large)
        # Where the others are in two units, their spread is about as large as the shift.
        spread = small[1] if large[1] > _FAR_APART * small[1] else large[1]
        if factor < _SLACK * _STOP and abs(ours[0] - theirs[0]) > _FAR_APART * spread:
            yield Gap(place, name, None)
        elif factor >= _SLACK * _WARN:
            yield Gap(place, name, factor, is_larger=large is ours)


def way_to_accept(columns: Collection[str], experiment: Experiment) -> str:
    accepted = experiment.sites.same_units
    settled = sorted({*(accepted if isinstance(accepted, list) else ()), *columns})
    value = shlex.quote(f"sites.same_units={json.dumps(settled, ensure_ascii=False)}")
    return f"Convert the files. If the units are the same, run the coordinator with --set {value}"


def first_few(findings: Sequence[object], most: int = 4) -> str:
    rest = f"; and {len(findings) - most} more" if len(findings) > most else ""
    return "; ".join(map(str, findings[:most])) + rest


def _factor(small: Scale, large: Scale) -> float:
    """How much larger both the mean and the spread are."""
    # A mean near zero is only noise.
    low, high = (max(abs(mean), std / 4) for mean, std in (small, large))
    if (_is_rare_count(small) or _is_rare_amount(small)) and large[1] < _FAR_APART * small[1]:
        return 1.0
    return min(high / low, large[1] / small[1])


def _is_rare_count(scale: Scale) -> bool:
    """A flag or a count that is mostly 0. Such a thing may well be common at another site."""
    mean, std = scale
    return 0 <= mean < std / 1.5 and 0.7 * mean * (1 - mean) <= std**2 < 4


def _is_rare_amount(scale: Scale) -> bool:
    """Such as a debt that few have. Its scale rests on a handful of records."""
    mean, std = scale
    return std / 20 < mean < std / 2
