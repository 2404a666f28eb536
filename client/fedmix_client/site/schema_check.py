"""Whether a run's schema, which comes from the coordinator, can express a site's data."""

import math

from fedmix_common import limits
from fedmix_common.data.description import MAX_INPUT_VALUES, SiteDescription
from fedmix_common.data.names import absent, by_key, key_of, listed
from fedmix_common.data.quantiles import LEVELS, MAX_INPUTS
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment.data import MAX_CLASSES, MAX_IMAGE_SIDE, MAX_VALUE, Data
from fedmix_common.pretrained.forms import for_whole_model, on_backbone


def check_fit(site: SiteDescription, schema: DataSchema, data: Data) -> None:
    _check_limits(schema)
    if bool(schema.target) != (site.task == "regression"):
        raise RefusedError(f"The coordinator's data schema is not for {site.task}.")
    if site.pixels:
        fits = for_whole_model(schema).holds_pixels
    elif site.columns:
        fits = bool(schema.columns)
    else:
        fits = (site.kind, site.shape, ()) == (schema.kind, schema.input_shape, schema.columns)
        fits &= not schema.backbone
    if not fits:
        raise InputError(f"This site holds {site.summary}, but the run is on {schema.summary}.")
    if data.spellings == "different" and (
        merged := absent(site.classes, schema.classes, "different")
    ):
        raise InputError(
            f"This site keeps spellings apart, but the run has no class spelled {listed(merged)}. "
            "data.spellings=different must be in the coordinator's experiment too."
        )
    if site.columns:
        _check_columns(site, schema, data)


def _check_limits(schema: DataSchema) -> None:
    shape = schema.input_shape
    scales = {1, *shape[:1]} if schema.kind != "text" else {0}
    is_sound = (
        min(shape, default=0) >= 1
        and math.prod(shape) <= MAX_INPUT_VALUES
        and _is_label_sound(schema)
        and {len(schema.mean), len(schema.std)} <= scales
        and (schema.records is None or 1 <= schema.records <= 10**9 * limits.WORKERS)
        and all(std > 0 for std in schema.std)
        and (not schema.columns or shape == (sum(column.width for column in schema.columns),))
        and len({key_of(column.name) for column in schema.columns}) == len(schema.columns)
        and (not schema.deep or schema.holds_pixels)
        and (schema.kind != "image" or len(shape) == 3)
        and (not schema.holds_pixels or (shape[0] in (1, 3) and max(shape) <= MAX_IMAGE_SIDE))
    )
    if not (is_sound and _are_quantiles_sound(schema) and _is_backbone_sound(schema)):
        raise RefusedError("The coordinator's data schema is malformed or past a site's limits.")


def _is_backbone_sound(schema: DataSchema) -> bool:
    has_text = any(column.is_text for column in schema.columns)
    if not schema.backbone:
        return not (has_text or schema.tuned)
    takes = "text" if has_text else None if schema.columns else "images"
    in_its_form = on_backbone(schema, schema.backbone, tuned=schema.tuned)
    return schema.backbone.takes == takes and schema == in_its_form


def _is_label_sound(schema: DataSchema) -> bool:
    if schema.target is None:
        return 2 <= len(schema.classes) <= MAX_CLASSES
    mean, std = schema.target
    return not schema.classes and std > 0 and max(abs(mean), std) <= 4 * MAX_VALUE


def _are_quantiles_sound(schema: DataSchema) -> bool:
    if not schema.quantiles:
        return True
    known = {index: values for index, values in enumerate(schema.quantiles) if values}
    return (
        (len(schema.quantiles),) == schema.input_shape
        and len(known) <= MAX_INPUTS
        and known.keys() <= set(schema.numeric_inputs)
        and all(len(values) == len(LEVELS) for values in known.values())
        and all(list(values) == sorted(values) for values in known.values())
    )


def _check_columns(site: SiteDescription, schema: DataSchema, data: Data) -> None:
    if key_of(site.label) != key_of(schema.label):
        raise InputError(f"This site's label is {site.label!r}, but the run's is {schema.label!r}.")
    ignored = {key_of(name) for name in data.ignore or ()}
    ours = {key_of(column.name): column for column in site.columns}
    theirs = {key_of(column.name): column for column in schema.columns}
    if lacking := [column.name for key, column in theirs.items() if key not in ours]:
        raise InputError(f"The run has columns that this site lacks: {listed(lacking)}.")
    if extra := [ours[key].name for key in ours if key not in theirs.keys() | ignored]:
        raise InputError(f"This site has columns that the run lacks: {listed(extra)}. Remove them.")
    for key, column in theirs.items():
        kind, own = "number" if column.categories is None else "category", ours[key]
        if column.is_text:
            if own.kind == "number":
                raise InputError(f"Column {own.name!r} is a number here, but text in the run.")
            continue
        if own.kind not in (kind, "empty"):
            raise InputError(f"Column {own.name!r} is a {own.kind} here, but a {kind} in the run.")
        unknown = absent(own.categories, column.categories or (), data.spellings)
        if unknown and key not in by_key(data.categories):
            raise InputError(
                f"Column {own.name!r} holds {listed(unknown)} here, but the run knows only "
                f"{listed(column.categories or ())}. Use those, or start a run with this site."
            )
