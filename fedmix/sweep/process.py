"""A sweep's cells on this machine, each a `fedmix run` process that never outlives its starter."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from fedmix.sweep.spec import Cell
from fedmix_common.devices import count_slots
from fedmix_common.errors import DivergedError
from fedmix_common.experiment.loading import to_toml
from fedmix_common.gpus import pinned_to
from fedmix_common.storage import write_atomically

LOG_FILE = "run.log"
# Says why the last attempt failed. A run that was killed, or never began, cannot say so itself.
FAILURE_FILE = "failure.txt"
_SECONDS_TO_STOP = 15


class RunProcess:
    def __init__(
        self,
        experiment: str,  # as TOML
        folder: Path,
        device: str,
        workers: int,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FAILURE_FILE).unlink(missing_ok=True)
        self._file = NamedTemporaryFile(prefix="fedmix-", suffix=".toml")  # noqa: SIM115
        self._file.write(experiment.encode())
        self._file.flush()
        options = [f"--out={folder}", f"--device={device}", f"--workers={workers}"]
        program = [sys.executable, "-P", "-m", "fedmix.sweep.supervised"]
        with (folder / LOG_FILE).open("ab") as log:
            self._log_start = log.tell()
            # In a group of its own, the run leaves Ctrl-C to us. The pipe ends it if we die.
            self._process = subprocess.Popen(
                [*program, "run", self._file.name, *options],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "OMP_NUM_THREADS": "1", **(environment or {})},
                process_group=0,
            )

    def has_ended(self) -> bool:
        """Once it has, its folder says how."""
        code = self._process.poll()
        if code not in (None, 0, DivergedError.exit_code):
            write_atomically(self._folder / FAILURE_FILE, self._explain(code) + "\n")
        return code is not None

    def close(self) -> None:
        """Stop it if it still runs. Its last checkpoint stays."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_SECONDS_TO_STOP)
        self._process.kill()
        self._process.wait()
        self._file.close()

    def _explain(self, code: int) -> str:
        log = b"\n" + (self._folder / LOG_FILE).read_bytes()[self._log_start :]
        _, found, message = log.rpartition(b"\nerror: ")
        if found:
            return message.decode(errors="replace").strip()
        hint = " The system may have run out of memory." if code == -9 else ""
        return f"The run stopped with exit code {code}.{hint}"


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
