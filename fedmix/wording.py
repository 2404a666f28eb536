"""Figures and states in words, alike in the terminal and in pages."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import get_args

from fedmix_server.progress.status import Activity, RunStatus, ScoreBasis, WorkerStatus
from fedmix_server.rounds.phase import listed

_LONG_SILENCE = 10.0
_MOST_ABSENCES = 10


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def mean_of(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def spread_of(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def mean_and_spread(values: Sequence[float], digits: int) -> str:
    figures = (mean_of(values), spread_of(values))
    return " ± ".join(f"{figure:.{digits}f}" for figure in figures if figure is not None) or "-"


def score_of(status: RunStatus) -> str:
    """The accuracy, and whose records it is of."""
    words, score = f"accuracy {status.accuracy:.1%}", status.score
    if score and score.test_records and score.tested_at == "coordinator":
        return f"{words} on {counted(score.test_records, 'test record')}"
    if score and score.test_records:
        records = counted(score.test_records, "held-out record")
        return f"{words} on {records} ({listed(score.sites)})"
    return words


def caveats_of(status: RunStatus) -> list[str]:
    """What a reader must know before trusting the model or its score."""
    attendance, score = status.attendance, status.score
    caveats = [
        f"{site} has been absent since round {since}."
        for site, since in attendance.absent_since.items()
    ] + [
        f"{site} missed {counted(rounds, 'round')}."
        for site, rounds in attendance.rounds_missed.items()
        if site not in attendance.absent_since
    ]
    if (more := len(caveats) - _MOST_ABSENCES) > 0:
        caveats[_MOST_ABSENCES:] = [f"Rounds also lacked {counted(more, 'other site')}."]
    if attendance.unjoined:
        caveats.append(f"{counted(attendance.unjoined, 'site')} never joined.")
    elif attendance.rounds_short:
        caveats.append(f"Not every site had joined until round {attendance.rounds_short + 1}.")
    if score and score.unscored and score.tested_at == "sites":
        caveats.append(f"The score leaves out {listed(score.unscored)}.")
    if score and status.state == "finished":
        if _is_like_guessing(status.accuracy, score):
            caveats.append(f"The model is no better than guessing ({score.guessing:.1%}).")
        if score.below_chance:
            caveats.append(
                f"The model does worse than guessing at {listed(score.below_chance)}: check that "
                "labels and units mean the same there."
            )
    return caveats


def _is_like_guessing(accuracy: float | None, score: ScoreBasis) -> bool:
    if accuracy is None or score.guessing is None or not score.test_records:
        return False
    standard_error = math.sqrt(score.guessing * (1 - score.guessing) / score.test_records)
    return accuracy <= score.guessing + 2 * standard_error


def figures_of(status: RunStatus) -> str:
    figures = []
    if status.accuracy is not None:
        figures.append(score_of(status))
    if status.loss is not None:
        figures += [f"loss {status.loss:.3f}", f"{duration(status.seconds)} in rounds"]
    if status.seconds_left:
        figures.append(f"about {duration(status.seconds_left)} left")
    return ", ".join(figures)


def situation_of(status: RunStatus) -> str:
    if status.state == "stopped":
        return "Stopped: no coordinator is running. The command that started it resumes it."
    if status.state != "running":
        return f"{status.state.capitalize()}. {status.error or ''}".strip()
    if status.silent_seconds > _LONG_SILENCE:
        return f"The coordinator exists, but has been silent for {duration(status.silent_seconds)}."
    return f"Waiting for {status.waiting_for}." if status.waiting_for else "Running."


def doing(worker: WorkerStatus) -> str:
    return worker.activity + (f" ({worker.clients:,} clients)" if worker.clients > 1 else "")


def first_workers(status: RunStatus, most: int) -> tuple[list[WorkerStatus], str]:
    """The workers to list, and a line that sums up the rest. Busy ones may be holding a round."""
    if len(status.workers) <= most:
        return status.workers, ""
    workers = sorted(status.workers, key=lambda worker: get_args(Activity).index(worker.activity))
    rest = Counter(worker.activity for worker in workers[most:])
    kinds = ", ".join(f"{count:,} {activity}" for activity, count in rest.most_common())
    return workers[:most], f"and {rest.total():,} more: {kinds}"
