"""What clients add up so that all know the classes' centres, and the shapes that it has."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import Layout, Spec, arrange

UNIT = 2**16  # sums are integers, so their order does not matter; this stands for 1.0
MOST_VALUES = 2**23  # in all signed sums together
_MOST_ROWS = 256
_RECORDS_A_ROW = 10
_SIDES = {2: 64, 3: 8, 4: 4}  # of a noisy centre, by the axes of an input: 64 values a channel
_MODES = {2: "linear", 3: "bilinear", 4: "trilinear"}


@dataclass(frozen=True)
class SumsFormat:
    classes: int  # a regression has one
    shape: tuple[int, ...]  # of a centre
    rows: int  # signed sums of each class. With none, the centres are noisy.

    @classmethod
    def of(cls, experiment: Experiment, schema: DataSchema, records: int) -> "SumsFormat":
        """`records` are those of all clients."""
        classes = len(schema.classes) or 1
        if not experiment.means.rehearse:
            return cls(classes, noisy_shape(schema), 0)
        if not (most := most_rows(schema)):
            raise InputError(
                f"means.rehearse cannot cover {classes} classes of shape {schema.input_shape}: "
                f"that is past {MOST_VALUES:,} values. Lower data.image_size, or leave it out."
            )
        rows = math.ceil(records / (classes * _RECORDS_A_ROW))
        return cls(classes, schema.input_shape, min(max(rows, 1), most))

    @property
    def layout(self) -> Layout:
        classes = self.classes
        shapes = {
            "counts": (classes,),
            "holders": (classes,),  # the clients that add to each class
            "inputs": (classes, *self.shape),
            "labels": (classes,),  # of a regression
            "noise": (classes,),  # its variance, in each value of `inputs`
            "signed": (classes, self.rows, *self.shape),
            "signed counts": (classes, self.rows),
        }
        return arrange(Spec(name, "int64", shape) for name, shape in shapes.items())

    def zeros(self) -> dict[str, Tensor]:
        return {spec.name: torch.zeros(spec.shape, dtype=torch.int64) for spec in self.layout}


def most_rows(schema: DataSchema) -> int:
    values = max(1, len(schema.classes) * math.prod(schema.input_shape))
    return min(_MOST_ROWS, MOST_VALUES // values)


def noisy_shape(schema: DataSchema) -> tuple[int, ...]:
    """Noise grows with the number of values, so images and signals are shrunk."""
    if schema.kind == "text":
        return (0,)  # any position has the labels' frequencies, so the counts say it all
    channels, *sides = shape = schema.input_shape
    return (channels, *(min(side, _SIDES.get(len(shape), side)) for side in sides))


def shrunk(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape[1:] == shape else functional.interpolate(x, shape[1:], mode="area")


def enlarged(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[1:] == shape:
        return x
    enlargement: Tensor = functional.interpolate(x, shape[1:], mode=_MODES[len(shape)])
    return enlargement
