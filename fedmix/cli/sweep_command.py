"""`fedmix sweep`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedmix.cli import options
from fedmix.cli.console import show_log


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    CSV = "csv"


def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="A sweep's TOML file.")],
    settings: options.Settings = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The sweep's folder; it resumes.", show_default="runs/NAME"),
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Runs at a time.", show_default="one a GPU, or one a core")
    ] = None,
    workers: Annotated[int, Option(min=1, help="Worker processes of each run.")] = 1,
    device: options.Device = "auto",
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the runs over this Ray cluster.")
    ] = None,
    table_only: Annotated[
        bool, Option("--table-only", help="Print the results so far, and run nothing.")
    ] = False,
    style: Annotated[Format, Option("--format", help="How to print the table.")] = Format.TEXT,
) -> None:
    """Run methods x settings x seeds from one file, and print a table of the results."""
    from fedmix.sweep.spec import load_sweep

    plan = load_sweep(file, options.keys_from(settings))
    folder = out or Path("runs") / file.stem
    show_log()
    from fedmix.sweep.outcome import with_stored_defaults
    from fedmix.sweep.sweeping import run_sweep
    from fedmix.sweep.table import Table

    plan = with_stored_defaults(plan, folder)
    if table_only:
        table = Table(plan, folder)
    else:
        table = run_sweep(plan, folder, jobs, workers, device, ray)
    print(getattr(table, style)(), end="")
    if not table_only:
        table.raise_failures()
