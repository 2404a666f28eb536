"""Learns a sites run's scales and quantiles from two masked sums. No site's own are seen."""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from fedmix_common.data.description import SiteDescription
from fedmix_common.data.moments import from_sums, measured
from fedmix_common.data.names import listed
from fedmix_common.data.scaling import scaled
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.statistics_request import StatisticsRequest
from fedmix_common.data.units import first_few, way_to_accept
from fedmix_common.errors import InputError, WorkerError
from fedmix_common.experiment import Experiment

log = logging.getLogger("fedmix")
_FAULTY = (
    "The sum of the sites' statistics is impossible. One site is faulty, and masks hide which."
)


class Summed(NamedTuple):
    arrays: Mapping[str, np.ndarray]  # zeros if it has no members
    members: Collection[str]
    left_out: Collection[str]  # sites with statistics, for whose --min-sites there were too few


async def pooled_schema(
    layout: DataSchema,
    sites: Mapping[str, SiteDescription],
    experiment: Experiment,
    add_up: Callable[[StatisticsRequest], Awaitable[Summed]],
) -> DataSchema:
    if not measured(layout):
        return scaled(layout, experiment, [], np.zeros(0))
    first = await add_up(StatisticsRequest(layout=layout))
    if first.left_out and not first.members:
        _require_bounds(layout, first.left_out)
    try:
        totals = from_sums(first.arrays["moments"])
        request = StatisticsRequest(layout=layout, totals=tuple(totals))
    except ValueError:
        raise WorkerError(_FAULTY) from None
    second = await add_up(request)
    if any((counts < 0).any() for counts in second.arrays.values()):
        raise WorkerError(_FAULTY)
    _check_depth(sites, second)
    _check_units(measured(layout), second, experiment)
    return scaled(layout, experiment, totals, second.arrays["histograms"])


def _require_bounds(layout: DataSchema, sites: Collection[str]) -> None:
    """Or the model would be trained on inputs of any size."""
    numbers = [column.bounds for column in layout.columns if column.categories is None]
    bounds = numbers if layout.columns else [layout.bounds]
    if not all(bounds) or (layout.target and not layout.target_bounds):
        raise InputError(
            f"Only {listed(sorted(sites))} can add to the statistics that scale the data, and that "
            "is too few to hide each one's part. The other sites are below their floor, or under "
            "a budget. Give each number's [LOWEST, HIGHEST] in data.bounds, or start those sites "
            f"with --min-sites {len(sites)}, which accepts so small a sum."
        )


def _check_depth(sites: Mapping[str, SiteDescription], summed: Summed) -> None:
    if not (deep := sorted(name for name, site in sites.items() if site.deep)):
        return
    others = sorted(set(summed.members).difference(deep))
    if len(others) == len(summed.members):
        cause = "no statistics say by how much"
    elif others and summed.arrays["other depth"].any():
        cause = f"those at {listed(others)} use far more"
    else:
        return
    raise InputError(
        f"The 16-bit images at {listed(deep)} use only part of their range, and {cause}. "
        "Say how many bits they use, such as with --set data.bit_depth=12."
    )


def _check_units(names: list[str], summed: Summed, experiment: Experiment) -> None:
    gaps, wide = (
        {name: count for name, count in zip(names, summed.arrays[key], strict=True) if count}
        for key in ("gaps", "wide gaps")
    )
    findings = [
        f"{name!r} is unlike the others' at {count} of {len(summed.members)} sites"
        for name, count in (wide or gaps).items()
    ]
    found = f"{first_few(findings)}. Each such site's own log says by how much."
    if wide:
        advice = way_to_accept(wide, experiment)
        raise InputError(f"The sites seem to use different units: {found} {advice}")
    if gaps:
        log.warning("Check that the sites use the same units: %s", found)
