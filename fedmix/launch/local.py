"""Workers on this machine, which never outlive the coordinator."""

import asyncio
import logging
import os
import subprocess
import sys
from typing import Self

from fedmix.launch.command import client_options
from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.cores import available_cores
from fedmix_common.devices import count_gpus, count_slots
from fedmix_common.errors import InputError, WorkerError

log = logging.getLogger("fedmix")

# A supervised worker ends when its standard input closes.
_CLIENT = (sys.executable, "-P", "-m", "fedmix", "client", "--supervised")


class LocalWorkers:
    def __init__(self, plan: WorkerPlan, count: int | None, cohort: int) -> None:
        threads, cores = plan.threads or 1, available_cores()
        self.count = count or min(
            cohort, count_slots(plan.device, count_gpus(plan.device), threads)
        )
        if threads > 1 and self.count * threads > cores:
            raise InputError(
                f"{self.count} workers of {threads} threads need more than the {cores} cores that "
                "this process has. Lower --workers or --threads."
            )
        self._plan = plan
        self._processes: list[subprocess.Popen[bytes]] = []
        if callable(plan.model):
            if self.count > 1:
                log.info('A factory trains on one worker. For more, pass model="FILE.py:make".')
            self.count = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()

    async def supervise(self, *_coordinator: object) -> None:
        """Start the workers, and raise if none is left."""
        if callable(self._plan.model):
            await work(self._plan)
            return
        threads = str(self._plan.threads)
        environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        for _ in range(self.count - len(self._processes)):  # tuning keeps the head's workers
            # In a session of its own, a worker leaves Ctrl-C to us. The pipe ends it if we die.
            process = subprocess.Popen(
                [*_CLIENT, *client_options(self._plan)],
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            self._processes.append(process)
        while any(process.poll() is None for process in self._processes):
            await asyncio.sleep(0.2)
        codes = sorted({process.returncode for process in self._processes})
        hint = " The system may have run out of memory." if -9 in codes else ""
        raise WorkerError(f"Every worker has stopped, with exit codes {codes}.{hint}")
