"""What the terminal shows: log lines, and a live view where there is a terminal."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmix_server.storage.metrics import RoundMetrics

log = logging.getLogger("fedmix")

_MOST_WORKERS = 8


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")  # looked up late: the view swaps it


def show_log(level: int = logging.INFO) -> None:
    log.handlers = [_ToStderr()]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("FEDMIX_DEBUG") else level)


@contextmanager
def progress_view(rounds: int) -> Iterator[dict[str, Any]]:
    """Yields the callbacks, by the names that `run` and `serve` give them."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield {"on_round": partial(_log_round, rounds)}
        return
    from rich.console import Console
    from rich.live import Live

    from fedmix.monitoring.terminal import draw_status
    from fedmix_server.progress.status import RunStatus

    latest = deque([RunStatus(rounds=rounds, waiting_for="PyTorch and the data to load")], maxlen=1)
    view = Live(
        console=Console(stderr=True, soft_wrap=True),  # so that a logged command can be copied
        get_renderable=lambda: draw_status(latest[0], _MOST_WORKERS),
        refresh_per_second=2,
        transient=True,
    )
    try:
        with view:
            yield {"on_status": latest.append}
    except KeyboardInterrupt:
        if latest[0].round:
            log.info("Stopped after round %d. The same command resumes.", latest[0].round)
        raise


def _log_round(rounds: int, metrics: "RoundMetrics") -> None:
    accuracy = "" if metrics.accuracy is None else f"accuracy {metrics.accuracy:.1%}, "
    figures = f"loss {metrics.loss:.3f}, {metrics.clients} clients, {metrics.seconds:.2f} s"
    log.info("Round %d/%d: %s%s", metrics.round, rounds, accuracy, figures)
