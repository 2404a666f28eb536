"""Notices sites whose numbers look as if they were in other units."""

import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from fedmix_common.data.description import Scale, SiteDescription
from fedmix_common.data.names import key_of, listed
from fedmix_common.data.schema import UNNAMED_LABEL, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment

log = logging.getLogger("fedmix")
_STOP, _WARN = 10.0, 2.0  # factors
_SLACK = 0.8  # a sample's figures may fall this far short of the true factor
_FAR_APART = 100  # standard deviations between means, as of Celsius and Kelvin
_THE_RUN = "the run's other sites"


@dataclass(frozen=True)
class _Gap:
    """Some sites' values are all `factor` times as large as all the others'."""

    column: str
    larger: list[str]
    smaller: list[str]
    factor: float | None  # None if they are shifted, and not scaled

    def __str__(self) -> str:
        size = f"about {float(f'{self.factor:.1g}'):,.0f} times as large" if self.factor else "far"
        than = "as at" if self.factor else "from its values at"
        return f"{self.column!r} at {listed(self.larger)} is {size} {than} {listed(self.smaller)}"


def check_units(sites: Mapping[str, SiteDescription], experiment: Experiment) -> None:
    _check({name: _described_scales(site) for name, site in sites.items()}, experiment)


def check_late_units(
    name: str, site: SiteDescription, schema: DataSchema, experiment: Experiment
) -> None:
    """A site that joins late had no part in the run's scaling."""
    _check({name: _described_scales(site), _THE_RUN: _agreed_scales(schema)}, experiment)


def _check(sites: Mapping[str, Mapping[str, Scale]], experiment: Experiment) -> None:
    accepted = experiment.sites.same_units or []
    if accepted is True:
        return
    names, columns = {}, defaultdict[str, dict[str, Scale]](dict)
    for site, scales in sorted(sites.items()):
        for name, scale in scales.items():
            if scale[1] and key_of(name) not in map(key_of, accepted):
                names[key_of(name)], columns[key_of(name)][site] = name, scale
    gaps = [gap for key, scales in columns.items() for gap in _gaps(names[key], scales)]
    if wide := [gap for gap in gaps if not gap.factor or gap.factor >= _SLACK * _STOP]:
        settled = sorted({*accepted, *(gap.column for gap in wide)})
        value = shlex.quote(f"sites.same_units={json.dumps(settled, ensure_ascii=False)}")
        raise InputError(
            f"The sites seem to use different units: {_first(wide)}. Convert the files. If the "
            f"units are the same, run the coordinator with --set {value}"
        )
    if gaps:
        log.warning("Check that the sites use the same units: %s.", _first(gaps))


def _gaps(column: str, scales: Mapping[str, Scale]) -> Iterator[_Gap]:
    """Sites that truly differ tend to leave no gap: others lie between them."""
    by_spread = sorted(scales, key=lambda site: scales[site][1])
    by_mean = sorted(scales, key=lambda site: scales[site][0])
    for cut in range(1, len(scales)):
        smaller, larger = by_spread[:cut], by_spread[cut:]
        factor = min(_factor(scales[low], scales[high]) for low, high in product(smaller, larger))
        distance = scales[by_mean[cut]][0] - scales[by_mean[cut - 1]][0]
        if factor >= _SLACK * _WARN:
            yield _Gap(column, larger, smaller, factor)
        elif distance > _FAR_APART * scales[by_spread[-1]][1]:
            yield _Gap(column, by_mean[cut:], by_mean[:cut], None)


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


def _described_scales(site: SiteDescription) -> dict[str, Scale]:
    columns = {column.name: column.scale for column in site.columns if column.scale}
    label = {site.label or UNNAMED_LABEL: site.target} if site.target else {}
    return (columns or _numbered(site.scales, site.kind)) | label


def _agreed_scales(schema: DataSchema) -> dict[str, Scale]:
    scales = list(zip(schema.mean, schema.std, strict=True))
    named = _numbered(scales, schema.kind)
    if schema.columns:
        pairs = zip(schema.features, scales, strict=True)
        named = {name: scale for (name, category), scale in pairs if category is None}
    if schema.target:
        named[schema.label or UNNAMED_LABEL] = schema.target
    # A constant is given a spread of 1, and an unmeasured input a mean of 0 as well.
    return {name: scale for name, scale in named.items() if scale[1] != 1}


def _numbered(scales: Sequence[Scale], kind: str) -> dict[str, Scale]:
    noun = "channel" if kind == "image" else "input"
    return {f"{noun} {index}": scale for index, scale in enumerate(scales)}


def _first(gaps: list[_Gap], most: int = 4) -> str:
    rest = f"; and {len(gaps) - most} more" if len(gaps) > most else ""
    return "; ".join(map(str, gaps[:most])) + rest
