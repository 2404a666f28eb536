"""Hands work to the one thread that uses torch, and imports torch only there.

A worker therefore registers at once, and hears from the coordinator while it is still starting.
"""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import RefusedError
from fedmix_common.tensors.flat import FlatTensors, MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.experiment import decode_experiment

if TYPE_CHECKING:
    from fedmix_client.runner import Answer, TaskRunner

T = TypeVar("T")


class ComputeThread:
    def __init__(self, plan: WorkerPlan, salt: str) -> None:
        self._plan, self._salt = plan, salt
        self._executor = ThreadPoolExecutor(1)
        self._slot = 0
        self._runner: TaskRunner | None = None

    async def greet(self, welcome: pb.Welcome) -> pb.WorkerMessage:
        experiment = decode_experiment(welcome.experiment)
        if experiment.is_sites_run != (self._plan.data is not None):
            raise RefusedError("A worker is a site if and only if it was started with --data.")
        self._slot = welcome.slot
        return await self._on_thread(lambda runner: runner.greet(experiment, welcome, self._salt))

    async def prepare(self, schema: str, is_late: bool) -> pb.WorkerMessage:
        def prepare(runner: "TaskRunner") -> pb.WorkerMessage:
            from fedmix_common.data.schema import DataSchema

            try:
                agreed = DataSchema.model_validate_json(schema)
            except ValidationError as error:
                raise MalformedError(f"The coordinator's schema is not valid: {error}") from None
            return runner.prepare(agreed, is_late=is_late)

        return await self._on_thread(prepare)

    async def go_on_with(self, backbone: FlatTensors) -> pb.WorkerMessage:
        return await self._on_thread(lambda runner: runner.go_on_with(backbone))

    async def do(
        self, task: pb.Task, payloads: Mapping[str, FlatTensors], interrupted: Callable[[], bool]
    ) -> "Answer":
        return await self._on_thread(lambda runner: runner.do(task, payloads, interrupted))

    async def spent(self) -> str | None:
        """What a site has spent of its privacy budget, if it has one."""
        return await self._on_thread(lambda runner: runner.spent()) if self._runner else None

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def _on_thread(self, step: Callable[["TaskRunner"], T]) -> T:
        def run() -> T:
            if self._runner is None:
                from fedmix_client.runner import TaskRunner

                self._runner = TaskRunner(self._plan, self._slot)
            return step(self._runner)

        return await asyncio.wrap_future(self._executor.submit(run))
