"""A site's class centres, made in its own terms so that they can serve any run."""

import math

import numpy as np

from fedmix_client.means.centres import Centres
from fedmix_client.means.noisy_centres import noisy_centres
from fedmix_client.means.signed_sums import signed_sums
from fedmix_client.site.ledger import Entry, Level
from fedmix_common.data.description import Scale, SiteDescription
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema

_AS_IT_IS, _WITHHELD = (0.0, 1.0), (math.nan, math.nan)


def new_centres(
    level: Level, subset: Subset, layout: DataSchema, entry: Entry, rng: np.random.Generator
) -> Centres:
    if level == "signed":
        return signed_sums(subset, layout, entry.terms.floor, rng)
    scales = _with_scales(layout, entry.description, declared=bool(entry.terms.budget))
    if scales.target:
        y = (subset.records.y - scales.target[0]) / scales.target[1]
        subset = Subset(Records(subset.records.x, y), subset.rows)
    return noisy_centres(subset, scales, entry.terms.floor, rng, entry.budget_for_means())


def _with_scales(layout: DataSchema, site: SiteDescription, *, declared: bool) -> DataSchema:
    """Records are clipped on the site's own scales, which no coordinator chooses."""
    scales: list[Scale]
    if declared:
        scales = [_spanning(bounds) for bounds in layout.limits()]
    elif site.columns:
        widths = zip(site.columns, layout.columns, strict=True)
        scales = [own.scale or _WITHHELD for own, column in widths for _ in range(column.width)]
    else:
        scales = list(site.scales if site.scales and not layout.backbone else [_AS_IT_IS])
    for index, (_, category) in enumerate(layout.features):
        if category is not None:
            scales[index] = _AS_IT_IS
    target = layout.target_bounds and _spanning(layout.target_bounds) if declared else site.target
    mean, std = (tuple(scale[part] for scale in scales) for part in (0, 1))
    return layout.model_copy(update={"mean": mean, "std": std, "target": target or layout.target})


def _spanning(bounds: tuple[float, float]) -> Scale:
    return (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 4
