"""What a run's inputs and labels mean. It is stored with the run and sent to every worker."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedmix_common.data.backbone import Backbone
from fedmix_common.devices import to_device
from fedmix_common.errors import InputError

PIXEL_BOUNDS = (0.0, 255.0)
FEATURE_BOUNDS = (-4.0, 4.0)  # they have a mean square of 1
UNNAMED_INPUTS, UNNAMED_LABEL = "x", "y"  # what settings call them, outside tables


class Column(BaseModel):
    """A table's column: one input for a number, one for each category, or many for a text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str
    categories: tuple[str, ...] | None = None  # None for a number
    bounds: tuple[float, float] | None = None
    # For free text, which has no categories: its features or tokens, or 0 without a backbone.
    text: int | None = Field(None, ge=0)

    @property
    def is_text(self) -> bool:
        return self.text is not None

    @property
    def values(self) -> Sequence[str | None]:
        """What each of its inputs stands for."""
        if self.text is not None:
            return [f"#{index}" for index in range(self.text)]
        return [None] if self.categories is None else self.categories

    @property
    def width(self) -> int:
        return len(self.values) if self.text is None else self.text


class DataSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Literal["image", "array", "text"]
    input_shape: tuple[int, ...]  # (channels, height, width) for images; (window,) for text
    classes: tuple[str, ...]  # for text, these are also the input symbols
    # In stored units, for each entry of an input's first axis, or one for all. Text has none.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # Limits on stored values that hold for any record. Differential privacy needs them.
    bounds: tuple[float, float] | None = None
    # Only for tables, whose kind is "array". A column's own bounds come before `bounds`.
    columns: tuple[Column, ...] = ()
    label: str | None = None
    # Standardised values are clamped to this size, where the scales leave out extreme values.
    clip: float | None = None
    # For 16-bit images with levels that 8 bits would lose: pixels keep their fractions.
    deep: bool = False
    # For regression, which has no classes: the label's mean and standard deviation.
    target: tuple[float, float] | None = None
    target_bounds: tuple[float, float] | None = None  # as `bounds`, in the label's own units
    # For tables and vectors: evenly spaced quantiles of each input in stored units, or none.
    quantiles: tuple[tuple[float, ...], ...] = ()
    # For training and validation, in all; of users' own data only.
    records: int | None = None
    # A pretrained model. The inputs are its features, or if it is `tuned`, its pixels or tokens.
    backbone: Backbone | None = None
    tuned: bool = False

    @property
    def holds_pixels(self) -> bool:
        """Whether stored inputs are what an image file holds: values from 0 to 255."""
        return self.kind == "image" and self.bounds == PIXEL_BOUNDS

    @property
    def summary(self) -> str:
        if self.backbone and not self.columns:
            return f"images, for {self.backbone.name}"
        return "a table" if self.columns else f"{self.kind}s of shape {self.input_shape}"

    @property
    def features(self) -> list[tuple[str, str | None]]:
        """The column behind each input of a table, and its category unless it is a number."""
        return [(column.name, value) for column in self.columns for value in column.values]

    def places(self) -> list[tuple[Column, slice]]:
        """Where each column is among a table's inputs."""
        ends = accumulate(column.width for column in self.columns)
        pairs = zip(self.columns, ends, strict=True)
        return [(column, slice(end - column.width, end)) for column, end in pairs]

    @property
    def numeric_inputs(self) -> list[int]:
        """The inputs of a table or a vector that stand for no category."""
        if self.columns:
            return [index for index, (_, value) in enumerate(self.features) if value is None]
        is_vector = self.kind == "array" and len(self.input_shape) == 1 and not self.backbone
        return list(range(self.input_shape[0])) if is_vector else []

    def standardise(self, x: Tensor) -> Tensor:
        """Turn a batch of stored inputs into the model's inputs."""
        if self.kind == "text":
            return x.long()
        shape = (-1, *[1] * (len(self.input_shape) - 1))
        mean = to_device(torch.tensor(self.mean), x.device).view(shape)
        std = to_device(torch.tensor(self.std), x.device).view(shape)
        scaled = x.to(torch.float32, copy=True).sub_(mean).div_(std)
        return scaled.clamp_(-self.clip, self.clip) if self.clip else scaled

    def limits(self) -> list[tuple[float, float]]:
        """The bounds of each entry of an input's first axis, or one pair for all."""
        if self.kind == "text":
            raise InputError("A privacy budget cannot protect overlapping text windows.")
        if self.target and not self.target_bounds:
            others = (
                "each numeric column's" if self.columns else f"the inputs' as {UNNAMED_INPUTS!r}"
            )
            raise InputError(
                "A privacy budget needs limits on the label that are declared in advance. Set "
                f'data.bounds = {{ "{self.label or UNNAMED_LABEL}" = [LOWEST, HIGHEST] }} in the '
                "experiment" + ("." if self.holds_pixels else f", with {others} beside it.")
            )
        if not self.columns:
            if self.bounds is None:
                key = f"{UNNAMED_INPUTS!r} in data.bounds" if self.target else "data.bounds"
                raise InputError(
                    "A privacy budget needs limits on the inputs that are declared in advance. "
                    f"Set {key} to [LOWEST, HIGHEST] in the experiment."
                )
            return [self.bounds]
        limits = []
        for column in self.columns:
            bounds = column.bounds or self.bounds if column.categories is None else (0.0, 1.0)
            if bounds is None:
                raise InputError(
                    f"A privacy budget needs limits on column {column.name!r} that are declared "
                    "in advance. Add its [LOWEST, HIGHEST] to data.bounds in the experiment."
                )
            limits += [FEATURE_BOUNDS if column.is_text else bounds] * column.width
        return limits
