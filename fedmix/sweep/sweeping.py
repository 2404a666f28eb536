"""A whole sweep: check it, run what is left, and keep its tables."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmix.launch.ray_cluster import connected, demand_for, warn_of_unusable_gpu
from fedmix.sweep.process import LocalRunner
from fedmix.sweep.schedule import Runner, pending_cells, run_cells, try_inputs
from fedmix.sweep.spec import Sweep
from fedmix.sweep.table import Table
from fedmix_common.devices import usable_gpus
from fedmix_common.storage import write_atomically
from fedmix_server.storage.lock import exclusive


def run_sweep(
    sweep: Sweep,
    out: Path,
    jobs: int | None = None,
    workers: int = 1,
    device: str = "auto",
    ray: str | None = None,
    stop_at: float = math.inf,
) -> Table:
    """Runs that are still going at `stop_at`, by `time.monotonic`, are stopped and can resume."""
    with _runner(device, workers, ray) as runner, exclusive(out):
        if cells := pending_cells(sweep, out):
            try_inputs(cells, out, elsewhere=ray is not None)
            run_cells(cells, out, runner, jobs, stop_at)
        table = Table(sweep, out)
        for suffix, content in (("txt", table.text), ("md", table.markdown), ("csv", table.csv)):
            write_atomically(out / f"table.{suffix}", content())
    return table


@contextmanager
def _runner(device: str, workers: int, ray: str | None) -> Iterator[Runner]:
    if ray is None:
        yield LocalRunner(usable_gpus(device), workers)
        return
    with connected(ray) as nodes:
        from fedmix.sweep.remote import RayRunner

        demand = demand_for(device, workers, nodes)
        warn_of_unusable_gpu(demand)
        yield RayRunner(demand, workers)
