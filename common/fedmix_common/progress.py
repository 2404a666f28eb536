"""How far a long job has come: a bar on a terminal, and elsewhere a line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger("fedmix")
_LINE_SECONDS = 20.0


def terminal() -> Console:
    """The same for a bar and a run's live view, so that they do not draw over each other."""
    return _console_on(getattr(sys.stderr, "rich_proxied_file", sys.stderr))  # a view wraps it


@lru_cache(maxsize=1)
def _console_on(stream: TextIO) -> Console:
    return Console(file=stream)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more records are done."""
    log.info("%s, for %s records.", title, f"{total:,}")
    if terminal().is_interactive and log.isEnabledFor(logging.INFO):
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=terminal(), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Progress", total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, last_line = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > _LINE_SECONDS:
            last_line = time.monotonic()
            log.info("%s: %s of %s.", title, f"{done:,}", f"{total:,}")

    yield advance
