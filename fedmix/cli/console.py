"""What the terminal shows: log lines, and a live view where there is a terminal."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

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


class _Optional:
    """A stream that may have lost its reader."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlive_terminal() -> None:
    """Go on if the terminal or the pipe closes, whoever prints: we, a library or a model."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdout, sys.stderr = (
        _Optional(stream or Path(os.devnull).open("w"))  # noqa: SIM115
        for stream in (sys.stdout, sys.stderr)
    )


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
        latest = {"rounds": rounds}  # a run that takes on its sites' budget gets other defaults
        yield {
            "on_status": lambda status: latest.update(rounds=status.rounds),
            "on_round": lambda metrics: _log_round(latest["rounds"], metrics),
        }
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
    from fedmix.wording import headline_of

    score = f"{headline_of(metrics)}, " if metrics.is_scored else ""
    if metrics.validation_loss is not None:
        score += f"validation loss {metrics.validation_loss:.4f}, "
    if metrics.loss is not None:
        score += f"loss {metrics.loss:.3f}, "
    figures = f"{metrics.clients} clients, {metrics.seconds:.2f} s"
    log.info("Round %d/%d: %s%s", metrics.round, rounds, score, figures)
