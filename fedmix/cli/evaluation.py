"""What `fedmix evaluate` prints."""

from fedmix import wording
from fedmix_common.figures import Figures
from fedmix_common.tasks import Score
from fedmix_common.tasks.class_score import ClassScore
from fedmix_common.wire.errors import printable
from fedmix_server.storage.metrics import stored_figures


def lines_of(score: Score) -> list[str]:
    figures = Figures(**stored_figures(score))
    first = f"{wording.headline_of(figures)} on {wording.counted(score.records, 'record')}"
    if isinstance(score, ClassScore) and score.headline == "accuracy":
        first = f"accuracy {score.accuracy:.4f} ({score.correct} of {score.records})"
    lines = [f"{first}, loss {score.loss:.4f}", ""]
    lines += [f"{label:<22}{value}" for label, value in wording.figure_rows(figures)]
    if isinstance(score, ClassScore) and score.confusion:
        lines += ["", *_matrix(score.task.names, score.confusion)]
    return [printable(line) for line in lines + wording.missing_of(figures)]


def _matrix(names: tuple[str, ...], confusion: list[list[int]]) -> list[str]:
    rows = [["true \\ predicted", *names]]
    rows += [[name, *map(str, row)] for name, row in zip(names, confusion, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
