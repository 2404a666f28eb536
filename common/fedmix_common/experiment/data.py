"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedmix_common.experiment.section import Only, Section

_STORED_SETS = ("cifar10", "cifar100", "femnist", "shakespeare", "mnist", "fashion-mnist")
_BENCHMARK = Only("data.source", "digits", *_STORED_SETS, "files")
_OWN_FILES = Only("data.source", "files", "sites")

MAX_IMAGE_SIDE = 1024
TINY_SIDE = 64  # up to which an image is no photo, and gets no pretrained model unasked
MAX_CLASSES = 10_000
MAX_VALUE = 1e30  # leaves room for sums in float32

# These say only how a file was saved, so each site, and each file to predict on, may have its own.
READING_KEYS = (
    "data.encoding",
    "data.columns",
    "data.sheet",
    "data.decimal",
    "data.missing",
    "data.unlabelled",
    "data.spellings",
    "data.class_level",
    "data.bit_depth",
)


def _ascending(pair: list[float]) -> list[float]:
    if len(pair) != 2 or not -MAX_VALUE <= pair[0] < pair[1] <= MAX_VALUE:
        raise ValueError("bounds are [lowest, highest]")
    return pair


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("use the name of an encoding, such as cp1252 or utf-16") from None
    return name


_Encoding = Annotated[str, AfterValidator(_known_encoding)]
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
    task: Annotated[Literal["classification", "regression"], _OWN_FILES] = "classification"
    """Whether the label is a class or a number."""
    label: Annotated[str | None, _OWN_FILES] = None
    """The label column of a table."""
    group: Annotated[str | None, Only("data.source", "files")] = None
    """The column that says which client owns a row."""
    ignore: Annotated[list[str] | None, _OWN_FILES] = None
    """Columns of a table that are not inputs, such as identifiers."""
    text: Annotated[list[str] | None, _OWN_FILES] = None
    """Columns of free text, such as messages. Those that read as sentences need no listing."""
    image_size: Annotated[int | None, _OWN_FILES] = Field(None, ge=4, le=MAX_IMAGE_SIDE)
    """Resize images to a square of this side. By default a pretrained model has its own, and
    for others only large or mixed sizes are resized."""
    classes: Annotated[_Names | None, _OWN_FILES] = None
    """The names of all classes, in the model's order. By default they come from the data."""
    categories: Annotated[dict[str, _Names] | None, _OWN_FILES] = None
    """The values of categorical columns, by column. By default they come from the data."""
    bounds: Annotated[_Bounds | dict[str, _Bounds] | None, _OWN_FILES] = None
    """`[lowest, highest]` of every number, or by column. A privacy budget clips to them."""
    layout: Annotated[Literal["images", "signals", "volumes"] | None, _OWN_FILES] = None
    """What arrays hold: `signals` of (channels, time), `volumes`, or by default `images`."""
    encoding: Annotated[_Encoding | None, _OWN_FILES] = None
    """The encoding of text files, such as `cp1252` or `utf-16`. By default it is UTF-8."""
    columns: Annotated[list[str] | None, _OWN_FILES] = None
    """The names of a table's columns, if it has no header row. `[]` says that it has one."""
    sheet: Annotated[str | None, _OWN_FILES] = None
    """The sheet to read, if a workbook has several."""
    decimal: Annotated[Literal[".", ","] | None, _OWN_FILES] = None
    """The decimal mark, if a table's numbers do not show it."""
    missing: Annotated[_Names | None, _OWN_FILES] = None
    """Cells that count as empty, besides `NA`, `?` and the like."""
    unlabelled: Annotated[Literal["refuse", "skip"] | None, _OWN_FILES] = None
    """`skip` leaves out a table's rows that have no label. By default they are refused."""
    spellings: Annotated[Literal["same", "different"] | None, _OWN_FILES] = None
    """Whether `38`, `038` and `38.0`, or `a` and `A`, are the `same` name or `different` ones."""
    class_level: Annotated[int | None, _OWN_FILES] = Field(None, ge=1)
    """Which folder in an image's path is its class: 1 for the top one, below any train or test."""
    bit_depth: Annotated[int | None, _OWN_FILES] = Field(None, ge=8, le=16)
    """How many bits 16-bit images use, such as 12. They are then scaled to match 8-bit ones."""
    holdout: float = Field(0.2, gt=0, lt=1)
    """The share of records held out for testing, where the data has no test set of its own."""
    validation: Annotated[float, _BENCHMARK] = Field(0.0, ge=0, lt=1)
    """Above 0, this share of the training records replaces the test set. Use it to tune."""
    test_records: Annotated[int | None, _BENCHMARK] = Field(None, ge=1)
    """Evaluate on at most this many records, drawn by the seed."""
