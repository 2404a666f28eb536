"""Means of a client's own inputs, as the inputs of a run. No record is read."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.data.names import key_of
from fedmix_common.data.schema import DataSchema

_LUMA = (0.299, 0.587, 0.114)  # as Pillow turns colour into grey


def restated(x: Tensor, layout: DataSchema, schema: DataSchema) -> Tensor:
    """`x` is in stored units, by the names in `layout`. A withheld value becomes 0."""
    if schema.kind == "text":
        return x
    if schema.columns:
        x = _rearranged(x, _places(schema, layout))
    elif schema.holds_pixels:
        x = _resized(x, schema.input_shape)
    return schema.model_copy(update={"clip": None}).standardise(x).nan_to_num(0.0)


def _places(schema: DataSchema, layout: DataSchema) -> np.ndarray:
    """Where each input of the run is among the site's, or -1."""
    ours, theirs = (
        [(key_of(name), value) for name, value in some.features] for some in (layout, schema)
    )
    exact = {feature: place for place, feature in enumerate(ours)}
    # A value that the run has as it is spelled, such as 038, stands for no other, such as 38.
    loose = {(key, v and key_of(v)): exact[key, v] for key, v in sorted(exact.keys() - set(theirs))}
    return np.array(
        [exact.get((key, v), loose.get((key, v and key_of(v)), -1)) for key, v in theirs], int
    )


def _rearranged(x: Tensor, places: np.ndarray) -> Tensor:
    # Position -1 is the added column of withheld values, which standardise to 0.
    return functional.pad(x, (0, 1), value=math.nan)[:, places]


def _resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[1] > shape[0]:
        x = (x * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if x.shape[2:] != shape[1:]:
        x = functional.interpolate(x, shape[1:], mode="bilinear", antialias=True)
    return x.expand(-1, *shape)
