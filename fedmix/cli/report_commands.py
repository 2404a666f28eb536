"""`fedmix status` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedmix.cli import options

_MOST_WORKERS = 20


def status(
    run_dir: options.RunDir,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every worker.")] = False,
) -> None:
    """Show how a run is doing, or how it ended."""
    from fedmix_server.progress.status_file import read_status

    found = read_status(run_dir)
    if as_json:
        import json

        print(json.dumps(found.model_dump(), indent=2))  # in ASCII, so safe on any terminal
        return
    from rich.console import Console

    from fedmix.monitoring.terminal import draw_status

    Console().print(draw_status(found, _MOST_WORKERS))


def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Run folders, or a sweep's folder.")
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The page to write.",
            show_default="DIR/report.html, or comparison.html for several",
        ),
    ] = None,
) -> None:
    """Write a run's report again, or a page that compares runs."""
    from fedmix.report import report_on

    print(f"Wrote {report_on(folders, out)}")
