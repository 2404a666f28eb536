"""A sweep's runs on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from fedmix.sweep.process import RunProcess
from fedmix.sweep.spec import Cell
from fedmix_common.devices import choose_gpu, count_gpus, count_slots, gpu_id
from fedmix_common.experiment.loading import to_toml


@dataclass(frozen=True)
class LocalRunner:
    device: str
    workers: int  # of each run
    gpus: int

    @classmethod
    def for_device(cls, device: str, workers: int) -> "LocalRunner":
        return cls(device, workers, count_gpus(device))

    def slots(self) -> int:
        return count_slots(self.device, self.gpus, self.workers)

    def start(self, cell: Cell, folder: Path, slot: int) -> RunProcess:
        experiment, index = to_toml(cell.experiment), choose_gpu(self.device, slot, self.gpus)
        if index is None:
            return RunProcess(experiment, folder, "cpu", self.workers)
        pinned = {"CUDA_VISIBLE_DEVICES": gpu_id(index, os.environ.get("CUDA_VISIBLE_DEVICES"))}
        return RunProcess(experiment, folder, "cuda", self.workers, pinned)
