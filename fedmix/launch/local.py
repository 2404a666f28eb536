"""Workers on this machine, which never outlive the coordinator."""

import asyncio
import logging
import os
import subprocess
import sys
from typing import Self

from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.cores import available_cores
from fedmix_common.devices import choose_gpu, count_gpus
from fedmix_common.errors import InputError, WorkerError
from fedmix_common.wire.address import Address
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")


def default_workers(device: str, threads: int) -> int:
    """One a GPU, or as many as the cores can serve."""
    gpus = 0 if device == "cpu" else count_gpus()
    if choose_gpu(device, 0, gpus) is None:
        return max(1, available_cores() // threads)
    return 1 if ":" in device else gpus


def client_command(plan: WorkerPlan) -> list[str]:
    """The command for a benchmark worker that ends when its standard input closes."""
    options = {
        "--invite": plan.invite,
        "--benchmark-data": plan.benchmark_data,
        "--model": plan.model,
        "--device": plan.device,
        "--threads": plan.threads,
    }
    words = [f"{option}={value}" for option, value in options.items() if value is not None]
    return [sys.executable, "-P", "-m", "fedmix", "client", "--supervised", *words]


class LocalWorkers:
    def __init__(self, plan: WorkerPlan, count: int | None, cohort: int) -> None:
        threads, cores = plan.threads or 0, available_cores()
        if threads < 1 or (count is not None and count < 1):
            raise InputError("--workers and --threads must be at least 1.")
        self.count = count or min(cohort, default_workers(plan.device, threads))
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

    async def supervise(self, _secrets: Secrets, _address: Address) -> None:
        """Start the workers, and raise if none is left."""
        if callable(self._plan.model):
            await work(self._plan)
            return
        threads = str(self._plan.threads)
        environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        for _ in range(self.count):
            # In a session of its own, a worker leaves Ctrl-C to us. The pipe ends it if we die.
            process = subprocess.Popen(
                client_command(self._plan),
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
