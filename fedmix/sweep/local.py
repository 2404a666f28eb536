"""A sweep's runs on this machine."""

from dataclasses import dataclass
from pathlib import Path

from fedmix.sweep.process import RunProcess
from fedmix.sweep.spec import Cell
from fedmix_common.devices import count_slots
from fedmix_common.experiment.loading import to_toml
from fedmix_common.gpus import pinned_to


@dataclass(frozen=True)
class LocalRunner:
    gpus: list[str]
    workers: int  # of each run

    def slots(self) -> int:
        return count_slots("auto", len(self.gpus), self.workers)

    def start(self, cell: Cell, folder: Path, slot: int) -> RunProcess:
        experiment = to_toml(cell.experiment)
        if not self.gpus:
            return RunProcess(experiment, folder, "cpu", self.workers)
        pinned = pinned_to(self.gpus[slot % len(self.gpus)])
        return RunProcess(experiment, folder, "cuda", self.workers, pinned)
