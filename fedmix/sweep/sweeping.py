"""A whole sweep: check it, run what is left, and keep its tables."""

from pathlib import Path

from fedmix.sweep.local import LocalRunner
from fedmix.sweep.schedule import pending_cells, run_cells
from fedmix.sweep.spec import Sweep
from fedmix.sweep.table import Table
from fedmix_common.storage import write_atomically
from fedmix_server.storage.lock import exclusive


def run_sweep(
    sweep: Sweep, out: Path, jobs: int | None = None, workers: int = 1, device: str = "auto"
) -> Table:
    runner = LocalRunner.for_device(device, workers)
    cells = pending_cells(sweep, out)
    with exclusive(out):
        if cells:
            run_cells(cells, out, runner, jobs)
        table = Table(sweep, out)
        for suffix, content in (("txt", table.text), ("md", table.markdown), ("csv", table.csv)):
            write_atomically(out / f"table.{suffix}", content())
    return table
