"""A sweep's runs on a Ray cluster. Each works in a folder on its node, and we keep a copy."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from fedmix.launch.ray_cluster import Demand, describe_loss
from fedmix.launch.user_files import UserFiles, pack_user_files, unpack_user_files
from fedmix.sweep import snapshot
from fedmix.sweep.process import FAILURE_FILE, LOG_FILE, RunProcess
from fedmix.sweep.spec import Cell
from fedmix_common.experiment.loading import to_toml
from fedmix_common.storage import write_atomically

log = logging.getLogger("fedmix")

_SECONDS_BETWEEN_COPIES = 10.0
_ATTEMPTS = 3  # for a cell whose node is lost


class NodeRun:
    """The actor. If it dies, so does its run."""

    def __init__(
        self, experiment: str, files: UserFiles, saved: bytes, device: str, workers: int
    ) -> None:
        self._temporary = TemporaryDirectory(prefix="fedmix-")
        self._folder = Path(self._temporary.name) / "run"
        specs = unpack_user_files(files, self._folder.parent)
        experiment = snapshot.relocated(experiment, specs)
        snapshot.restore(saved, self._folder, specs)
        with (self._folder / LOG_FILE).open("a", encoding="utf-8") as file:
            print(f"Running on Ray node {ray.util.get_node_ip_address()}.", file=file)
        self._process = RunProcess(experiment, self._folder, device, workers)
        self._copied_at = time.monotonic()

    def follow(self) -> tuple[bool, bytes | None]:
        """After a moment: whether the run has ended, and a copy of its folder if one is due."""
        time.sleep(0.5)
        if self._process.has_ended():
            return True, snapshot.take(self._folder)
        is_due = time.monotonic() >= self._copied_at + _SECONDS_BETWEEN_COPIES
        return False, self._copy() if is_due else None

    def stop(self) -> bytes | None:
        with self._temporary:
            self._process.close()
            return self._copy()

    def _copy(self) -> bytes | None:
        with suppress(FileNotFoundError):
            if snapshot.has_checkpoint(copy := snapshot.take(self._folder)):
                self._copied_at = time.monotonic()
                return copy
        return None


class RemoteJob:
    _actor: Any
    _news: Any  # the actor's next answer

    def __init__(self, cell: Cell, folder: Path, runner: "RayRunner") -> None:
        self._cell, self._folder, self._runner = cell, folder, runner
        self._attempts = 0
        self._files = pack_user_files(cell.experiment.model.name, cell.experiment.method.name)
        self._specs = {role: cell.experiment.value(f"{role}.name") for role in self._files}
        (folder / FAILURE_FILE).unlink(missing_ok=True)
        self._start()

    def has_ended(self) -> bool:
        if not ray.wait([self._news], timeout=0)[0]:
            return False
        try:
            ended, copy = ray.get(self._news)
        except ray.exceptions.RayError as error:
            return self._give_up_or_restart(describe_loss(error))
        self._has_node = True
        if copy:
            snapshot.restore(copy, self._folder, self._specs)
        if not ended:
            self._news = self._actor.follow.remote()
        return bool(ended)

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):
            if self._has_node and (copy := ray.get(self._actor.stop.remote(), timeout=60)):
                snapshot.restore(copy, self._folder, self._specs)
        ray.kill(self._actor)

    def _start(self) -> None:
        self._attempts += 1
        self._has_node = False
        demand = self._runner.demand
        self._actor = ray.remote(**demand.options)(NodeRun).remote(
            to_toml(self._cell.experiment),
            self._files,
            snapshot.take(self._folder),
            demand.device,
            self._runner.workers,
        )
        self._news = self._actor.follow.remote()

    def _give_up_or_restart(self, reason: str) -> bool:
        self._has_node = False
        if self._attempts >= _ATTEMPTS:
            write_atomically(self._folder / FAILURE_FILE, f"Ray lost the run. {reason}\n")
            return True
        log.warning("Ray lost %s, so it resumes from our copy. %s", self._cell.name, reason)
        ray.kill(self._actor)
        self._start()
        return False


@dataclass(frozen=True)
class RayRunner:
    demand: Demand
    workers: int  # of each run

    def slots(self) -> int:
        return self.demand.room

    def start(self, cell: Cell, folder: Path, slot: int) -> RemoteJob:
        return RemoteJob(cell, folder, self)
