"""A run's status at the foot of the terminal, with the log scrolling above it."""

import threading
from collections import deque
from typing import Self

from rich.live import Live
from rich.text import Text

from fedmix.monitoring.terminal import draw_status
from fedmix_common.progress import terminal
from fedmix_server.progress.status import RunStatus

_PERIOD = 0.5
_MOST_WORKERS = 8


class LiveView:
    """Draws on a thread of its own, and prints log lines in batches.

    A redraw for each line would hold up the coordinator when a thousand workers join.
    """

    def __init__(self, rounds: int) -> None:
        self.status = RunStatus(rounds=rounds, waiting_for="PyTorch and the data to load")
        self._lines: deque[str] = deque()
        self._live = Live(console=terminal(), auto_refresh=False, transient=True)
        self._closed = threading.Event()
        self._drawer = threading.Thread(target=self._keep_drawing, daemon=True)

    def update(self, status: RunStatus) -> None:
        self.status = status

    def write(self, line: str) -> None:
        self._lines.append(line)

    def __enter__(self) -> Self:
        self._live.start()
        self._draw()
        self._drawer.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._closed.set()
        try:
            self._drawer.join()
            self._draw()
        finally:
            self._live.stop()

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_PERIOD):
            self._draw()

    def _draw(self) -> None:
        if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
            # Not wrapped, so that a command in the log can be copied.
            self._live.console.print(Text("\n".join(lines)), soft_wrap=True)
        self._live.update(draw_status(self.status, _MOST_WORKERS), refresh=True)
