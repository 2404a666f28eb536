"""A run's status, drawn for a terminal."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from fedmix import wording
from fedmix_common.wire.errors import printable
from fedmix_server.progress.status import RunStatus

_STYLES = {"running": "", "finished": "green", "stopped": "yellow"}


def draw_status(status: RunStatus, most_workers: int) -> RenderableType:
    progress = Table.grid(padding=(0, 1))
    progress.add_row(
        _text(f"Round {status.round}/{status.rounds}", "bold"),
        ProgressBar(
            status.round if status.state == "finished" else status.rounds, status.round, width=40
        ),
    )
    lines: list[RenderableType] = [progress]
    if figures := wording.figures_of(status):
        lines.append(_text(figures[0].upper() + figures[1:]))
    lines.append(_text(wording.situation_of(status), _STYLES.get(status.state, "red")))
    lines += [_text(caveat, "yellow") for caveat in wording.caveats_of(status)]
    workers, rest = wording.first_workers(status, most_workers)
    if workers:
        names = Column("Worker", max_width=32, no_wrap=True)
        devices = Column("Device", max_width=16, no_wrap=True)
        table = Table(names, devices, "Doing", box=None, pad_edge=False)
        for worker in workers:
            table.add_row(*map(_text, (worker.name, worker.device or "-", wording.doing(worker))))
        lines.append(table)
    if rest:
        lines.append(_text(rest, "dim"))
    return Group(*lines)


def _text(words: str, style: str = "") -> Text:
    """Neither rich's markup nor a terminal's control characters take effect."""
    return Text(printable(words), style)
