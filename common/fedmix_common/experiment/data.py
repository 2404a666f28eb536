"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedmix_common.experiment.section import Only, Section

_STORED_SETS = ("cifar10", "cifar100", "femnist", "shakespeare", "mnist", "fashion-mnist")
_BENCHMARK = Only("data.source", "digits", *_STORED_SETS, "files")
_OWN_FILES = Only("data.source", "files", "sites")

MAX_IMAGE_SIDE = 1024
MAX_CLASSES = 10_000
MAX_VALUE = 1e30  # leaves room for sums in float32


def _ascending(pair: list[float]) -> list[float]:
    if len(pair) != 2 or not -MAX_VALUE <= pair[0] < pair[1] <= MAX_VALUE:
        raise ValueError("bounds are [lowest, highest]")
    return pair


_Bounds = Annotated[list[float], AfterValidator(_ascending)]
_Names = Annotated[list[str | int], Field(max_length=MAX_CLASSES)]


class Data(Section):
    source: Literal[
        "digits",
        "cifar10",
        "cifar100",
        "femnist",
        "shakespeare",
        "mnist",
        "fashion-mnist",
        "files",
        "sites",
    ] = "digits"
    """A public set, your own `files` split for a benchmark, or `sites` that bring their own."""
    path: Annotated[str | None, Only("data.source", *_STORED_SETS, "files", "sites")] = None
    """A local copy of a public set, your files, or the coordinator's test set in a sites run."""
    label: Annotated[str | None, _OWN_FILES] = None
    """The label column of a table."""
    group: Annotated[str | None, Only("data.source", "files")] = None
    """The column that says which client owns a row."""
    ignore: Annotated[list[str] | None, _OWN_FILES] = None
    """Columns of a table that are not inputs, such as identifiers."""
    image_size: Annotated[int | None, _OWN_FILES] = Field(None, ge=4, le=MAX_IMAGE_SIDE)
    """Resize images to a square of this side. By default, only large or mixed sizes are resized."""
    classes: Annotated[_Names | None, _OWN_FILES] = None
    """The names of all classes, in the model's order. By default they come from the data."""
    categories: Annotated[dict[str, _Names] | None, _OWN_FILES] = None
    """The values of categorical columns, by column. By default they come from the data."""
    bounds: Annotated[_Bounds | dict[str, _Bounds] | None, _OWN_FILES] = None
    """`[lowest, highest]` of every number, or by column. A privacy budget clips to them."""
    holdout: float = Field(0.2, gt=0, lt=1)
    """The share of records held out for testing, where the data has no test set of its own."""
    validation: Annotated[float, _BENCHMARK] = Field(0.0, ge=0, lt=1)
    """Above 0, this share of the training records replaces the test set. Use it to tune."""
    test_records: Annotated[int | None, _BENCHMARK] = Field(None, ge=1)
    """Evaluate on at most this many records, drawn by the seed."""
