"""What a site knows of its data. It tells the `public` part, which the coordinator distrusts."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedmix_common import limits
from fedmix_common.data.names import key_of
from fedmix_common.data.quantiles import MAX_BINS, MAX_INPUTS
from fedmix_common.experiment.data import MAX_CLASSES, MAX_IMAGE_SIDE, MAX_VALUE

MAX_DESCRIPTION_BYTES = 1_000_000
MAX_INPUT_VALUES = 3 * MAX_IMAGE_SIDE**2
MAX_NAME_LENGTH = 200
MAX_CATEGORIES = 1000

_Value = Annotated[float, Field(ge=-2 * MAX_VALUE, le=2 * MAX_VALUE)]  # in stored units
Scale = tuple[_Value, Annotated[float, Field(ge=0, le=2 * MAX_VALUE)]]  # a mean and a deviation
# The mean of each bin, when an input's sorted values are cut into bins of equally many records.
Bins = Annotated[tuple[_Value, ...], Field(max_length=MAX_BINS)]
_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ColumnDescription(_Message):
    name: _Name
    kind: Literal["number", "category", "text", "empty"]
    categories: tuple[_Name, ...] = Field((), max_length=MAX_CATEGORIES)
    scale: Scale | None = None


class SiteDescription(_Message):
    version: Literal[1] = 1
    kind: Literal["image", "array", "text"]
    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field((), max_length=8)  # none for a table
    pixels: bool = False  # images with values from 0 to 255, which can be resized
    deep: bool = False  # 16-bit images with levels that 8 bits would lose
    photos: bool = False  # images that are large enough for a pretrained model
    records: int = Field(ge=1, le=10**9)  # those that the site trains on
    classes: tuple[_Name, ...] = Field((), max_length=MAX_CLASSES)
    scales: tuple[Scale, ...] = ()  # one for each entry of an input's first axis, or none
    columns: tuple[ColumnDescription, ...] = Field((), max_length=limits.TABLE_COLUMNS)
    label: _Name | None = None
    task: Literal["classification", "regression"] = "classification"
    target: Scale | None = None  # of a label that is a number
    bins: tuple[Bins, ...] = ()  # for each column, or each input of a vector, or none

    @property
    def summary(self) -> str:
        """Equal for two sites only if their inputs can mean the same."""
        if self.columns:
            return "a table"
        if self.pixels:
            return "images"
        return f"{'text' if self.kind == 'text' else 'arrays'} of shape {self.shape}"

    def public(self) -> Self:
        """Without the figures, which leave only under masks."""
        columns = tuple(column.model_copy(update={"scale": None}) for column in self.columns)
        return self.model_copy(
            update={"scales": (), "columns": columns, "target": None, "bins": ()}
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.columns) == bool(self.shape) or (self.columns and self.kind != "array"):
            raise ValueError("a table has columns, and any other data has a shape")
        if math.prod(self.shape) > MAX_INPUT_VALUES:
            raise ValueError(f"an input has more than {MAX_INPUT_VALUES} values")
        if (self.kind == "image" and len(self.shape) != 3) or (
            self.pixels and self.kind != "image"
        ):
            raise ValueError("an image's shape is (channels, height, width)")
        if self.deep and not self.pixels:
            raise ValueError("only images are deep")
        if self.pixels and (self.shape[0] not in (1, 3) or max(self.shape) > MAX_IMAGE_SIDE):
            raise ValueError(f"an image has 1 or 3 channels, and sides up to {MAX_IMAGE_SIDE}")
        if self.scales and (len(self.scales),) != self.shape[:1]:
            raise ValueError("there is one scale for each entry of the first axis")
        if self.task == "regression" and (self.classes or self.kind == "text"):
            raise ValueError("regression has no classes")
        if self.target and self.task != "regression":
            raise ValueError("only regression has a label with a scale")
        if self.bins and (len(self.bins),) != (self.shape or (len(self.columns),)):
            raise ValueError("there are bins for each column, or for each input of a vector")
        if sum(map(bool, self.bins)) > MAX_INPUTS:
            raise ValueError(f"at most {MAX_INPUTS} inputs have bins")
        if any(list(means) != sorted(means) for means in self.bins):
            raise ValueError("the means of bins ascend")
        if len({key_of(column.name) for column in self.columns}) < len(self.columns):
            raise ValueError("a column appears twice")
        return self
