"""Figures and states in words, alike in the terminal and in pages."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import get_args

from fedmix_common.figures import SHARES, Figures, Metric, label_of, shown
from fedmix_server.progress.status import Activity, RunStatus, WorkerStatus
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


def title_of(metric: Metric) -> str:
    """For a column or an axis, whose values are multiplied by `scale_of`."""
    label = label_of(metric)
    return label[0].upper() + label[1:] + (" (%)" if metric in SHARES else "")


def scale_of(metric: Metric) -> int:
    return 100 if metric in SHARES else 1


def figure(metric: str, value: float) -> str:
    return f"{label_of(metric)} {shown(metric, value)}"


def headline_of(score: Figures) -> str:
    if score.rmse is not None:
        rmse = figure("rmse", score.rmse)
        return rmse if score.r2 is None else f"{figure('r2', score.r2)} and {rmse}"
    if score.headline == "auc" and score.auc is not None:
        recall = f"recall {score.sensitivity:.1%} of {score.positive!r}"
        return f"{figure('auc', score.auc)} and {recall} at specificity {score.specificity:.1%}"
    return f"accuracy {score.accuracy:.1%}"


def guessing_of(score: Figures) -> str | None:
    """What the headline would be for a model that knew nothing."""
    if score.guessing_rmse is not None:
        rmse = figure("rmse", score.guessing_rmse)
        return rmse if score.r2 is None else f"R squared 0 and {rmse}"
    if score.headline == "auc":
        return "AUC 0.5"
    return None if score.guessing is None else f"{score.guessing:.1%}"


def score_of(status: RunStatus) -> str:
    """The headline, whose records it is of, and the score of guessing."""
    if not (score := status.score):
        return ""
    words = headline_of(score)
    if score.test_records and score.tested_at == "coordinator":
        words += f" on {counted(score.test_records, 'test record')}"
    elif score.test_records:
        words += f" on {counted(score.test_records, 'held-out record')} ({listed(score.sites)})"
    if guessing := guessing_of(score):
        words += f", against {guessing} for guessing"
    return words


def figure_rows(score: Figures) -> list[tuple[str, str]]:
    """Every figure that applies, as a name and a value."""
    rows = [(label_of(name), shown(name, value)) for name, value in score.values().items()]
    if score.guessing is not None:
        rows.append(("accuracy of guessing", shown("accuracy", score.guessing)))
    if score.guessing_rmse is not None:
        rows.append(("RMSE of guessing", shown("rmse", score.guessing_rmse)))
    if score.positive is not None:
        rows.append(("positive class", repr(score.positive)))
        rows.append(("threshold", f"{score.threshold or 0.5:.4g}"))
        rows.append(("mean predicted risk", f"{score.mean_risk:.2%}"))
        rows.append(("true rate", f"{score.true_rate:.2%}"))
    return rows


def missing_of(score: Figures) -> list[str]:
    if not score.missing:
        return []
    names = ", ".join(map(repr, score.missing_classes))
    if more := score.missing - len(score.missing_classes):
        names += f" and {more:,} more"
    return [
        f"The score has no record of the {'class' if score.missing == 1 else 'classes'} {names}."
    ]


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
        caveats += missing_of(score) + _like_guessing(score)
        if score.below_chance:
            caveats.append(
                f"The model does worse than guessing at {listed(score.below_chance)}: check that "
                "labels and units mean the same there."
            )
    return caveats


def _like_guessing(score: Figures) -> list[str]:
    if score.beats_guessing(score.headline) is not False or score.guessing == 1:
        return []
    if score.auc is not None and score.beats_guessing("auc"):
        return [
            f"Its accuracy is no better than guessing ({guessing_of(score)}), but it ranks records "
            f"with {figure('auc', score.auc)}: `fedmix predict --threshold` can use that."
        ]
    return [f"The model is no better than guessing ({guessing_of(score)})."]


def figures_of(status: RunStatus) -> str:
    figures = []
    if status.score:
        best = f"best in round {status.best_round}: " if status.best_round else ""
        figures.append(best + score_of(status))
    if status.loss is not None:
        figures.append(f"loss {status.loss:.3f}")
    if status.round:
        figures.append(f"{duration(status.seconds)} in rounds")
    if status.seconds_left:
        figures.append(
            f"{'up to' if status.best_round else 'about'} {duration(status.seconds_left)} left"
        )
    return ", ".join(figures)


def situation_of(status: RunStatus) -> str:
    if status.state == "stopped":
        return "Stopped: no coordinator is running. The command that started it resumes it."
    if status.state == "finished" and status.round < status.rounds:
        return "Finished early: the validation loss had stopped improving."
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
