"""A site's part of the pooled statistics, and its check that its units are the other sites'.

All of it is worked out from the figures in the site's ledger, which rest on the floor, and none
from its records. So no request, however it is made up, can draw out more than those.
"""

import logging
import math
from collections.abc import Callable

import numpy as np

from fedmix_common.data.description import Scale, SiteDescription
from fedmix_common.data.moments import Moments, as_sums, measured, own_scales, rest_of
from fedmix_common.data.scaling import own_histograms, pooled_scales
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.statistics_request import StatisticsRequest
from fedmix_common.data.units import Gap, first_few, gaps_between, way_to_accept
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment import Experiment

log = logging.getLogger("fedmix")
_OTHER_DEPTH = 3  # a ratio of spreads; 14 bits in a 16-bit file make it 4


def answer(
    request: StatisticsRequest,
    site: SiteDescription,
    experiment: Experiment,
    random: Callable[[str], np.random.Generator],
) -> dict[str, np.ndarray]:
    layout, names, rng = request.layout, measured(request.layout), random("blur")
    own = [scale and _blurred(scale, rng) for scale in own_scales(site, layout)]
    if request.totals is None:
        return {"moments": as_sums(site.records, own)}
    if len(request.totals) != len(names):
        raise RefusedError("The coordinator's pooled statistics do not fit its data schema.")
    totals = [Moments(*total) for total in request.totals]
    others = [
        scale and rest_of(total, site.records, scale)
        for total, scale in zip(totals, own, strict=True)
    ]
    gaps = list(gaps_between(names, own, others, experiment))
    _warn_of(gaps)
    places = np.arange(len(names))
    return {
        "histograms": own_histograms(site, layout, experiment, totals, random("histograms")),
        "gaps": np.isin(places, [gap.place for gap in gaps]),
        "wide gaps": np.isin(places, [gap.place for gap in gaps if gap.is_wide]),
        "other depth": np.array([layout.deep and _is_other_depth(site, own[0], others[0])]),
    }


def check_late_units(site: SiteDescription, schema: DataSchema, experiment: Experiment) -> None:
    """For a site that had no part in the run's scaling."""
    scales = own_scales(site, schema), pooled_scales(schema)
    gaps = list(gaps_between(measured(schema), *scales, experiment))
    if wide := [gap for gap in gaps if gap.is_wide]:
        advice = way_to_accept([gap.column for gap in wide], experiment)
        raise InputError(f"The sites seem to use different units: {first_few(wide)}. {advice}")
    _warn_of(gaps)


def _blurred(scale: Scale, rng: np.random.Generator) -> Scale:
    """Within its rounding. With known counts, a sum of rounded figures could be taken apart."""
    mean, std = scale
    step = 10.0 ** (math.floor(math.log10(std)) - 1) if std else 0.0
    return mean + step * rng.uniform(-0.5, 0.5), std + step * rng.uniform(-0.5, 0.5)


def _is_other_depth(site: SiteDescription, own: Scale | None, others: Scale | None) -> bool:
    """Dim 16-bit images are scaled by their statistics, which must then suit every site."""
    if not (own and others):
        return False
    dim, bright = (own, others) if site.deep else (others, own)
    return bright[1] > _OTHER_DEPTH * dim[1]


def _warn_of(gaps: list[Gap]) -> None:
    if gaps:
        widest_first = sorted(gaps, key=lambda gap: not gap.is_wide)
        log.warning("Check that the sites use the same units: %s.", first_few(widest_first))
