"""What a cell's run folder says about it."""

import operator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from fedmix.sweep.process import FAILURE_FILE
from fedmix.sweep.spec import Cell, Sweep
from fedmix_common.errors import StorageError
from fedmix_common.experiment.format_1 import with_format_1_defaults
from fedmix_common.figures import LOWER_IS_BETTER, Metric
from fedmix_common.methods.custom import method_digest
from fedmix_server.storage.header import as_stored, has_format_1_defaults
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder

State = Literal["finished", "diverged", "failed", "unfinished", "not started"]


@dataclass(frozen=True)
class Outcome:
    state: State
    metrics: list[RoundMetrics]
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        """Whether another attempt would end the same way. Divergence follows from the seed."""
        return self.state in ("finished", "diverged")

    @property
    def best_round(self) -> int | None:
        return self.metrics[-1].best_round if self.metrics else None

    @property
    def delivered(self) -> RoundMetrics:
        return self.metrics[(self.best_round or 0) - 1]

    def score(self, metric: Metric, last_rounds: int = 1) -> float | None:
        """The best round's, or else the mean of the evaluations in the last rounds."""
        rounds = [self.delivered] if self.best_round else self.metrics[-last_rounds:]
        scores = [score for m in rounds if (score := m.value(metric)) is not None]
        return fmean(scores) if scores else None

    def personal_accuracy(self) -> float | None:
        return self.metrics[-1].personal_accuracy

    def personal_r2(self) -> float | None:
        return self.metrics[-1].personal_r2

    def rounds_to(self, metric: Metric, target: float) -> int | None:
        """Until an evaluation first reached `target`."""
        reaches = operator.le if metric in LOWER_IS_BETTER else operator.ge
        scores = ((m.round, m.value(metric)) for m in self.metrics)
        return next(
            (n for n, score in scores if score is not None and reaches(score, target)), None
        )

    def seconds_to(self, metric: Metric, target: float) -> float | None:
        rounds = self.rounds_to(metric, target)
        return sum(m.seconds for m in self.metrics[:rounds]) if rounds else None


def with_stored_defaults(sweep: Sweep, out: Path) -> Sweep:
    """Cells that are yet to run get the defaults of those that have, so that rows compare."""
    if not any(has_format_1_defaults(cell.experiment, out / cell.name) for cell in sweep.cells):
        return sweep

    def former(cell: Cell) -> Cell:
        return Cell(cell.name, with_format_1_defaults(cell.experiment))

    return replace(
        sweep, rows=[replace(row, cells=[*map(former, row.cells)]) for row in sweep.rows]
    )


def read_outcome(out: Path, cell: Cell) -> Outcome:
    """Raises ConflictError if the folder holds another experiment."""
    folder, failure = RunFolder(out / cell.name), out / cell.name / FAILURE_FILE
    try:
        folder.check_usable(cell.experiment)
        metrics = list(folder.metrics)
        if (folder.path / "experiment.toml").exists():
            info = folder.info()
            # With the same `rounds` it has stopped early. With more, it is yet to be extended.
            rounds = len(metrics), folder.experiment().rounds
            if info.state == "finished" and cell.experiment.rounds in rounds:
                return Outcome("finished", metrics)
            # A folder with no results may be reused, so its divergence may be another's.
            if info.state == "diverged" and (metrics or _holds(folder, cell)):
                return Outcome("diverged", metrics, info.error)
    except StorageError as error:
        return Outcome("failed", [], str(error))
    if failure.exists():
        return Outcome("failed", metrics, failure.read_text(encoding="utf-8").strip())
    return Outcome("unfinished" if metrics else "not started", metrics)


def _holds(folder: RunFolder, cell: Cell) -> bool:
    method = cell.experiment.method
    if method.is_custom and folder.info().method != method_digest(method.name):
        return False
    return folder.experiment().resolved() == as_stored(cell.experiment, folder.path).resolved()
