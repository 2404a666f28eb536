"""What a run's inputs and labels mean. It is stored with the run and sent to every worker."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from fedmix_common.devices import to_device
from fedmix_common.errors import InputError

PIXEL_BOUNDS = (0.0, 255.0)
UNNAMED_INPUTS, UNNAMED_LABEL = "x", "y"  # what settings call them, outside tables


class Column(BaseModel):
    """A table's column: one input for a number, or one input for each of its categories."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str
    categories: tuple[str, ...] | None = None  # None for a number
    bounds: tuple[float, float] | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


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

    @property
    def holds_pixels(self) -> bool:
        """Whether stored inputs are what an image file holds: values from 0 to 255."""
        return self.kind == "image" and self.bounds == PIXEL_BOUNDS

    @property
    def summary(self) -> str:
        return "a table" if self.columns else f"{self.kind}s of shape {self.input_shape}"

    @property
    def features(self) -> list[tuple[str, str | None]]:
        """The column behind each input of a table, and its category unless it is a number."""
        return [
            (column.name, category)
            for column in self.columns
            for category in ([None] if column.categories is None else column.categories)
        ]

    @property
    def numeric_inputs(self) -> list[int]:
        """The inputs of a table or a vector that stand for no category."""
        if self.columns:
            return [index for index, (_, value) in enumerate(self.features) if value is None]
        is_vector = self.kind == "array" and len(self.input_shape) == 1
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
            limits += [bounds] * column.width
        return limits
