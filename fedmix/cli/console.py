"""What the terminal shows: log lines, and a progress bar where there is a terminal."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedmix_server.storage.metrics import RoundMetrics

log = logging.getLogger("fedmix")


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")  # looked up late: the bar replaces it


def show_log(level: int = logging.INFO) -> None:
    log.handlers = [_ToStderr()]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("FEDMIX_DEBUG") else level)


@contextmanager
def round_progress(rounds: int) -> Iterator[Callable[["RoundMetrics"], None]]:
    if not sys.stderr.isatty():
        yield lambda metrics: log.info("Round %d/%d: %s", metrics.round, rounds, _summary(metrics))
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("Round"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}"),
    )
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=rounds)

        def show(metrics: "RoundMetrics") -> None:
            if not bar.tasks[0].completed:  # rounds from before a resume say nothing of the speed
                bar.reset(task, completed=metrics.round - 1)
            bar.update(task, completed=metrics.round, description=_summary(metrics))

        yield show


def _summary(metrics: "RoundMetrics") -> str:
    accuracy = "" if metrics.accuracy is None else f"accuracy {metrics.accuracy:.1%}, "
    return f"{accuracy}loss {metrics.loss:.3f}, {metrics.clients} clients, {metrics.seconds:.2f} s"
