"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import Field

from fedmix_common.experiment.section import Only, Section

_STORED_SETS = ("cifar10", "cifar100", "femnist", "shakespeare", "mnist", "fashion-mnist")
_OWN_FILES = Only("data.source", "files", "sites")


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
    holdout: float = Field(0.2, gt=0, lt=1)
    """The share of records held out for testing, where the data has no test set of its own."""
    validation: Annotated[float, Only("data.source", "digits", *_STORED_SETS, "files")] = Field(
        0.0, ge=0, lt=1
    )
    """Above 0, this share of the training records replaces the test set. Use it to tune."""
    test_records: int | None = Field(None, ge=1)
    """Evaluate on at most this many records, drawn by the seed."""
