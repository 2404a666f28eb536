"""Publishes a running coordinator's status, twice a second."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from fedmix_common.experiment import Experiment
from fedmix_server.progress.status import Activity, RunStatus, WorkerStatus
from fedmix_server.progress.status_file import remove_status, write_status
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.workers.dispatcher import Dispatcher
from fedmix_server.workers.registry import KINDS
from fedmix_server.workers.worker import Worker

_PERIOD = 0.5


class Monitor:
    def __init__(self, experiment: Experiment, folder: RunFolder, dispatcher: Dispatcher) -> None:
        self._is_sites_run = experiment.is_sites_run
        self._folder = folder.path
        self._dispatcher = dispatcher
        self._recorded = RunStatus(rounds=experiment.rounds).after(folder.metrics)

    def observe(self, metrics: RoundMetrics) -> None:
        self._recorded = self._recorded.after([metrics])

    @asynccontextmanager
    async def publishing(self, on_status: Callable[[RunStatus], None]) -> AsyncIterator[None]:
        """Write the status to the run folder, and pass it to `on_status` on the event loop."""

        async def publish(writer: ThreadPoolExecutor) -> None:
            while True:
                on_status(status := self._status())
                stored = status.without_devices() if self._is_sites_run else status
                await asyncio.wrap_future(writer.submit(write_status, self._folder, stored))
                await asyncio.sleep(_PERIOD)

        with ThreadPoolExecutor(1) as writer:
            publisher = asyncio.create_task(publish(writer))
            try:
                yield
            finally:
                publisher.cancel()
                writer.submit(remove_status, self._folder)
                on_status(self._status())

    def _status(self) -> RunStatus:
        workers = [self._worker(worker) for worker in self._dispatcher.registry.present.values()]
        live = {"workers": workers, "waiting_for": self._dispatcher.waiting_for}
        return self._recorded.model_copy(update=live)

    def _worker(self, worker: Worker) -> WorkerStatus:
        registry = self._dispatcher.registry
        task = registry.running.get(worker.name)
        resting: Activity = "loading data" if worker.name in registry.preparing else "idle"
        return WorkerStatus(
            name=worker.name,
            device=worker.device,
            activity=KINDS[task.kind].activity if task else resting,
            clients=len(task.clients) if task else 0,
        )
