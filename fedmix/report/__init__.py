"""`report.html`: one self-contained page about a run."""

import io
from pathlib import Path

from fedmix_common.storage import write_atomically
from fedmix_server.storage.run_folder import RunFolder

_TEMPLATE = Path(__file__).with_name("report.html.jinja")

Curve = list[tuple[int, float]]


def write_report(folder: RunFolder) -> None:
    import jinja2

    accuracy: Curve = []
    loss: Curve = []
    seconds, last = 0.0, None
    for last in folder.metrics:
        seconds += last.seconds
        loss.append((last.round, last.loss))
        if last.accuracy is not None:
            accuracy.append((last.round, 100 * last.accuracy))
    page = jinja2.Template(_TEMPLATE.read_text(encoding="utf-8"), autoescape=True).render(
        name=folder.path.resolve().name,
        info=folder.info(),
        experiment=folder.experiment().resolved(),
        last=last,
        seconds=seconds,
        curves=_plot({"Accuracy (%)": accuracy, "Training loss": loss}),
    )
    write_atomically(folder.path / "report.html", page)


def _plot(curves: dict[str, Curve]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.2))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.15, top=0.9)
    for index, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), index, title=title, xlabel="Round")
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]
