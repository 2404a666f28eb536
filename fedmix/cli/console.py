"""What the terminal shows: log lines, and a live view where there is a terminal."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmix_server.storage.metrics import RoundMetrics

log = logging.getLogger("fedmix")


class _Lines(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._write(prefix + self.format(record))


def _to_stderr(line: str) -> None:
    sys.stderr.write(f"{line}\n")


def show_log(level: int = logging.INFO) -> None:
    log.handlers = [_Lines(_to_stderr)]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("FEDMIX_DEBUG") else level)


@contextmanager
def progress_view(rounds: int) -> Iterator[dict[str, Any]]:
    """Yields the callbacks, by the names that `run` and `serve` give them."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield {"on_round": partial(_log_round, rounds)}
        return
    from fedmix.cli.live_view import LiveView

    view, plain = LiveView(rounds), log.handlers
    log.handlers = [_Lines(view.write)]
    try:
        with view:
            yield {"on_status": view.update}
    except KeyboardInterrupt:
        if view.status.round:
            _to_stderr(f"Stopped after round {view.status.round}. The same command resumes.")
        raise
    finally:
        log.handlers = plain


def _log_round(rounds: int, metrics: "RoundMetrics") -> None:
    accuracy = "" if metrics.accuracy is None else f"accuracy {metrics.accuracy:.1%}, "
    figures = f"loss {metrics.loss:.3f}, {metrics.clients} clients, {metrics.seconds:.2f} s"
    log.info("Round %d/%d: %s%s", metrics.round, rounds, accuracy, figures)
