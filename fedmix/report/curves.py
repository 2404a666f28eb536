"""Learning curves as SVG. Legends are HTML, so that no name ever reaches matplotlib."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedmix.wording import scale_of, title_of
from fedmix_common.figures import Metric
from fedmix_server.storage.metrics import RoundMetrics

History = NDArray[np.float64]  # a row for each round, with these columns:
ROUND, SECONDS, SCORE, LOSS = range(4)

_MOST_POINTS = 400


@dataclass(frozen=True)
class Pen:
    colour: str
    dashes: tuple[int, ...]


PENS = [
    Pen(str(colour), dashes)
    for dashes in ((), (5, 2), (1, 2), (6, 2, 1, 2))
    for colour in TABLEAU_COLORS.values()
]


def history_of(rounds: Iterable[RoundMetrics], metric: Metric = "accuracy") -> History:
    rows = [(each.round, each.wall_seconds, each.value(metric), each.loss) for each in rounds]
    history = np.array(rows, dtype=np.float64).reshape(-1, 4)  # None becomes NaN
    history[:, SECONDS] = history[:, SECONDS].cumsum()
    history[:, SCORE] *= scale_of(metric)
    return history


def draw_curves(groups: Sequence[Sequence[History]], metric: Metric = "accuracy") -> Markup:
    """A line for each group: the mean of its runs, in a band of one standard deviation."""
    panels = (
        (title_of(metric), "Round", ROUND, SCORE),
        (title_of(metric), "Seconds", SECONDS, SCORE),
        ("Training loss", "Round", ROUND, LOSS),
    )
    figure = Figure(figsize=(11, 3.4))
    figure.subplots_adjust(left=0.045, right=0.985, bottom=0.14, top=0.91, wspace=0.2)
    for index, (title, label, x, y) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index, xlabel=label)
        axes.set_title(title, y=1)  # a given position spares a costly layout pass
        for runs, pen in zip(groups, PENS, strict=False):
            _draw_line(axes, runs, x, y, pen)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=x == ROUND, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup('<svg role="img" aria-label="Curves"' + svg.getvalue().partition("<svg")[2])


def _draw_line(axes: Axes, runs: Sequence[History], x: int, y: int, pen: Pen) -> None:
    shared_rounds = min(map(len, runs))
    stack = np.stack([run[:shared_rounds] for run in runs])
    rows = np.flatnonzero(np.isfinite(stack[:, :, y]).all(axis=0))
    if len(rows) > _MOST_POINTS:
        rows = rows[np.linspace(0, len(rows) - 1, _MOST_POINTS).round().astype(int)]
    across, values = stack[:, rows, x].mean(axis=0), stack[:, rows, y]
    mean, marker = values.mean(axis=0), "." if len(rows) < 30 else ""
    axes.plot(across, mean, color=pen.colour, dashes=pen.dashes, marker=marker)
    if len(runs) > 1:
        spread = values.std(axis=0, ddof=1)
        axes.fill_between(across, mean - spread, mean + spread, color=pen.colour, alpha=0.15, lw=0)
