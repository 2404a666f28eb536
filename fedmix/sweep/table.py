"""A sweep's results, as text, Markdown and CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmix.inference import as_cell
from fedmix.report.seeds import Seeds, commonest
from fedmix.sweep.outcome import Outcome, read_outcome
from fedmix.sweep.spec import Row, Sweep
from fedmix.wording import mean_and_spread, mean_of, scale_of, spread_of, title_of
from fedmix_common.errors import WorkerError
from fedmix_common.figures import SHARES, Metric, label_of

_PERSONAL: dict[Metric, Callable[[Outcome], float | None]] = {
    "accuracy": Outcome.personal_accuracy,
    "r2": Outcome.personal_r2,
}


@dataclass(frozen=True)
class Summary(Seeds[Outcome]):
    row: Row

    @property
    def notes(self) -> str:
        seeds = defaultdict(list)
        for cell, outcome in zip(self.row.cells, self.runs, strict=True):
            if outcome.state != "finished":
                done = f" after round {len(outcome.metrics)}" if outcome.metrics else ""
                seeds[outcome.state].append(f"seed {cell.experiment.seed}{done}")
        return "; ".join(f"{state}: {', '.join(which)}" for state, which in seeds.items())


class Table:
    def __init__(self, sweep: Sweep, out: Path) -> None:
        self._sweep = sweep
        self._keys = list(dict.fromkeys(key for row in sweep.rows for key in row.setting))
        self.summaries = [
            Summary([read_outcome(out, cell) for cell in row.cells], row) for row in sweep.rows
        ]
        finished = [run for summary in self.summaries for run in summary.finished]
        self._metric = sweep.metric or commonest(run.delivered.headline for run in finished)
        self._has_best = any(run.best_round for run in finished)
        self._personal = {
            metric: measure
            for metric, measure in _PERSONAL.items()
            if any(measure(run) is not None for run in finished)
        }

    def text(self) -> str:
        return "".join("  ".join(line).rstrip() + "\n" for line in _aligned(self._lines()))

    def markdown(self) -> str:
        header, *body = _aligned([[_escaped(text) for text in line] for line in self._lines()])
        rule = ["-" * len(text) for text in header]
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))

    def csv(self) -> str:
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        figures = [self._metric, f"{self._metric}_sd", "seeds", "finished"]
        if self._sweep.target:
            figures += ["reached_target", "rounds_to_target", "seconds_to_target"]
        for metric in self._personal:
            figures += [f"personal_{metric}", f"personal_{metric}_sd"]
        if self._has_best:
            figures.append("best_round")
        writer.writerow(["method", *self._keys, *figures, "notes"])
        for summary in self.summaries:
            scores = summary.values(self._score)
            values = [mean_of(scores), spread_of(scores), len(summary.runs), len(summary.finished)]
            if self._sweep.target:
                rounds, seconds = _costs(summary, self._metric, self._sweep.target)
                values += [len(rounds), mean_of(rounds), mean_of(seconds)]
            for personal in map(summary.values, self._personal.values()):
                values += [mean_of(personal), spread_of(personal)]
            if self._has_best:
                values.append(mean_of(summary.values(lambda run: run.best_round)))
            numbers = ["" if value is None else round(value, 6) for value in values]
            labels = map(as_cell, self._labels(summary.row))
            writer.writerow([*labels, *numbers, summary.notes])
        return file.getvalue()

    def raise_failures(self) -> None:
        """Divergence is a result. A failure is not, and a script should hear of it."""
        failures = [
            f"{cell.name}: {outcome.error}"
            for summary in self.summaries
            for cell, outcome in zip(summary.row.cells, summary.runs, strict=True)
            if outcome.state == "failed"
        ]
        if failures:
            raise WorkerError(
                f"{len(failures)} of the cells failed; the same command tries them again. "
                f"The first was {failures[0]}"
            )

    def _score(self, run: Outcome) -> float | None:
        return run.score(self._metric, self._sweep.last_rounds)

    def _labels(self, row: Row) -> list[str]:
        values = (row.setting.get(key, "") for key in self._keys)
        return [row.method, *(str(v).lower() if isinstance(v, bool) else str(v) for v in values)]

    def _lines(self) -> list[list[str]]:
        last, target = self._sweep.last_rounds, self._sweep.target
        metric = self._metric
        title = title_of(metric) + ("" if last == 1 or self._has_best else f", last {last} rounds")
        personal = [f"Personal {label_of(own)}{' (%)' * (own in SHARES)}" for own in self._personal]
        best = ["Best round"] if self._has_best else []
        lines = [["Method", *self._keys, title, *personal, *best, "Seeds"]]
        if target:
            goal = f"{scale_of(metric) * target:g}{'%' if metric in SHARES else ''}"
            lines[0] += [f"{unit} to {goal}" for unit in ("Rounds", "Seconds")]
        for summary in self.summaries:
            line = [*self._labels(summary.row), summary.figure(metric, self._score)]
            line += [summary.figure(*each) for each in self._personal.items()]
            if best:
                line.append(mean_and_spread(summary.values(lambda run: run.best_round), 0))
            line.append(summary.count)
            if target:
                rounds, seconds = _costs(summary, metric, target)
                finished = len(summary.finished)
                line += [_cost(rounds, finished, 0), _cost(seconds, finished, 1)]
            lines.append(line)
        if any(notes := [summary.notes for summary in self.summaries]):
            lines = [[*line, note] for line, note in zip(lines, ["Notes", *notes], strict=True)]
        return lines


def _costs(summary: Summary, metric: Metric, target: float) -> tuple[list[float], list[float]]:
    """The rounds and seconds of the runs that reached the target."""
    rounds = summary.values(lambda run: run.rounds_to(metric, target))
    return rounds, summary.values(lambda run: run.seconds_to(metric, target))


def _cost(values: Sequence[float], finished: int, digits: int) -> str:
    if len(values) == finished:
        return mean_and_spread(values, digits)
    return (
        f"{mean_and_spread(values, digits)} ({len(values)} of {finished})"
        if values
        else "not reached"
    )


def _aligned(lines: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [[text.ljust(width) for text, width in zip(line, widths, strict=True)] for line in lines]


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))
