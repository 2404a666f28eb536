"""A page that compares runs. Those that differ only in their seed count as one experiment."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmix.report.curves import PENS, History, draw_curves, history_of
from fedmix.report.rendering import render
from fedmix.report.seeds import Seeds, commonest
from fedmix.wording import mean_and_spread
from fedmix_common.experiment import Experiment
from fedmix_common.figures import Metric
from fedmix_server.progress.status import RunStatus
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    path: Path  # from the folder that holds all the runs
    experiment: Experiment
    status: RunStatus
    history: History

    @property
    def seed(self) -> int:
        return self.experiment.seed

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.experiment.resolved().items() if key != "seed"}


class Group(Seeds[Run]):
    @property
    def name(self) -> str:
        parents = {run.path.parent for run in self.runs}
        is_cell = all(run.path.name == f"seed-{run.seed}" for run in self.runs)
        if is_cell and len(parents) == 1 and parents != {Path()}:
            return str(*parents)
        return ", ".join(str(run.path) for run in self.runs)

    @property
    def histories(self) -> list[History]:
        """Of the finished runs, or else of the one that got furthest."""
        runs = self.finished or [max(self.runs, key=lambda run: run.status.round)]
        return [run.history for run in runs]

    def figures(self, metric: Metric) -> list[str]:
        moved = self.values(lambda run: sum(run.status.tensor_bytes.values()) / 1e6 or None)
        return [
            self.figure(metric, lambda run: run.status.value(metric)),
            mean_and_spread(self.values(lambda run: run.status.seconds), 1),
            mean_and_spread(moved, 1),
        ]


def comparison_page(folders: Sequence[RunFolder]) -> str:
    root = Path(os.path.commonpath([folder.path.resolve().parent for folder in folders]))
    statuses = [read_status(folder.path) for folder in folders]
    metric = commonest(status.headline for status in statuses if status.score)
    groups = _grouped([_read(*run, root, metric) for run in zip(folders, statuses, strict=True)])
    return render(
        "comparison",
        name=root.name,
        runs=len(folders),
        groups=groups,
        metric=metric,
        pens=PENS,
        curves=draw_curves([group.histories for group in groups], metric),
        common=_common_settings([group.runs[0] for group in groups]),
    )


def _read(folder: RunFolder, status: RunStatus, root: Path, metric: Metric) -> Run:
    path = folder.path.resolve().relative_to(root)
    return Run(path, folder.experiment(), status, history_of(folder.metrics, metric))


def _common_settings(runs: Sequence[Run]) -> dict[str, Any]:
    """The keys with one value wherever they apply. FedAvg having no `lam` is no difference."""
    every = [(run.experiment, run.settings) for run in runs]
    given = {key: value for _, settings in every for key, value in settings.items()}
    return {
        key: value
        for key, value in given.items()
        if all(own.get(key) == value or each.unmet_condition(key) for each, own in every)
    }


def _grouped(runs: Sequence[Run]) -> list[Group]:
    """A repeat of the same seed says nothing of the spread over seeds, so it stands apart."""
    groups: dict[tuple[str, int], list[Run]] = defaultdict(list)
    repeats: Counter[tuple[str, int]] = Counter()
    for run in runs:
        experiment = json.dumps(run.settings, sort_keys=True)
        groups[experiment, repeats[experiment, run.seed]].append(run)
        repeats[experiment, run.seed] += 1
    return [Group(members) for members in groups.values()]
