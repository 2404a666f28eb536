"""A sweep's runs on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from fedmix.sweep.process import RunProcess
from fedmix.sweep.spec import Cell
from fedmix_common.cores import available_cores
from fedmix_common.devices import choose_gpu, count_gpus, gpu_id
from fedmix_common.experiment.loading import to_toml


@dataclass(frozen=True)
class LocalRunner:
    device: str
    workers: int  # of each run
    gpus: int

    @classmethod
    def for_device(cls, device: str, workers: int) -> "LocalRunner":
        return cls(device, workers, 0 if device == "cpu" else count_gpus())

    def slots(self) -> int:
        """One run a GPU, or as many as the cores can serve."""
        if choose_gpu(self.device, 0, self.gpus) is None:
            return max(1, available_cores() // self.workers)
        return 1 if ":" in self.device else self.gpus

    def start(self, cell: Cell, folder: Path, slot: int) -> RunProcess:
        experiment, index = to_toml(cell.experiment), choose_gpu(self.device, slot, self.gpus)
        if index is None:
            return RunProcess(experiment, folder, "cpu", self.workers)
        pinned = {"CUDA_VISIBLE_DEVICES": gpu_id(index, os.environ.get("CUDA_VISIBLE_DEVICES"))}
        return RunProcess(experiment, folder, "cuda", self.workers, pinned)
