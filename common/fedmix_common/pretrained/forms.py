"""Whether data needs a backbone, and the two forms that a schema has on one.

A head is trained on features. A tuned model takes what the backbone takes: pixels or tokens.
"""

from collections.abc import Callable, Collection

from fedmix_common.data.backbone import TOKEN_SCALE, Backbone, Takes
from fedmix_common.data.description import SiteDescription
from fedmix_common.data.names import listed
from fedmix_common.data.schema import FEATURE_BOUNDS, PIXEL_BOUNDS, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.data import TINY_SIDE

FindBackbone = Callable[[Takes | None], Backbone | None]


def no_backbone(takes: Takes | None) -> None:
    if takes:
        raise InputError(f"These {takes} need a pretrained model, and none was given.")


def wanted_by(sites: Collection[SiteDescription], experiment: Experiment) -> Takes | None:
    """What the run's backbone must take, if it has one."""
    model = experiment.model
    if texts := {each.name for site in sites for each in site.columns if each.kind == "text"}:
        if not (model.is_pretrained or model.name == "auto"):
            raise InputError(
                f"Column {listed(sorted(texts))} holds free text, which only a pretrained model "
                "reads. Leave model.name out, or list the column in data.ignore."
            )
        return "text"
    has_pixels, is_deep = all(site.pixels for site in sites), any(site.deep for site in sites)
    if model.is_pretrained and is_deep:
        raise InputError(
            "These 16-bit images use only part of their range. For a pretrained model, say how "
            "many bits they use, such as with --set data.bit_depth=12."
        )
    if model.is_pretrained and not has_pixels:
        raise InputError(
            f"{model.name} needs image files, uint8 images or a column of text, but the data is "
            f"{next(iter(sites)).summary}. If a column holds text, list it in data.text."
        )
    # These keys speak of a network on pixels.
    is_steered = experiment.method.layer or experiment.train.augment or model.weights
    is_open = model.name == "auto" and (model.is_tuned or not is_steered)
    is_large = (experiment.data.image_size or TINY_SIDE + 1) > TINY_SIDE
    are_photos = has_pixels and not is_deep and is_large and any(site.photos for site in sites)
    return "images" if model.is_pretrained or (is_open and are_photos) else None


def on_backbone(schema: DataSchema, backbone: Backbone | None, *, tuned: bool) -> DataSchema:
    """`schema` may be the data's own, or in either form."""
    if backbone is None:
        return schema
    schema = schema.model_copy(update={"backbone": backbone, "tuned": tuned})
    if backbone.takes == "text":
        width, std = (backbone.tokens, TOKEN_SCALE) if tuned else (backbone.width, 1.0)
        return _with_text_inputs(schema, width, std)
    pixels = {
        "kind": "image",
        "input_shape": (3, backbone.size, backbone.size),
        "mean": backbone.mean,
        "std": backbone.std,
        "bounds": PIXEL_BOUNDS,
    }
    features = {
        "kind": "array",
        "input_shape": (backbone.width,),
        "mean": (0.0,),
        "std": (1.0,),
        "bounds": FEATURE_BOUNDS,
    }
    return schema.model_copy(update=pixels if tuned else features)


def for_head(schema: DataSchema) -> DataSchema:
    return on_backbone(schema, schema.backbone, tuned=False)


def for_whole_model(schema: DataSchema) -> DataSchema:
    return on_backbone(schema, schema.backbone, tuned=True)


def without_text(schema: DataSchema) -> DataSchema:
    """A table's other inputs."""
    plain = _with_text_inputs(schema, 0, 1.0)
    return plain.model_copy(update={"backbone": None, "tuned": False})


def _with_text_inputs(schema: DataSchema, width: int, std: float) -> DataSchema:
    def spliced(values: tuple[object, ...], of_text: object) -> tuple[object, ...]:
        each = values * schema.input_shape[0] if len(values) == 1 else values
        parts = (
            (of_text,) * width if column.is_text else each[place]
            for column, place in schema.places()
        )
        return tuple(value for part in parts for value in part)

    columns = tuple(
        column.model_copy(update={"text": width}) if column.is_text else column
        for column in schema.columns
    )
    return schema.model_copy(
        update={
            "columns": columns,
            "input_shape": (sum(column.width for column in columns),),
            "mean": spliced(schema.mean, 0.0),
            "std": spliced(schema.std, std),
            "quantiles": spliced(schema.quantiles, ()) if schema.quantiles else (),
        }
    )
