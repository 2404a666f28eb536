"""Runs the cells that are not settled, several at a time."""

import logging
import math
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Protocol

from fedmix.planning import plan_server
from fedmix.sweep.outcome import Outcome, read_outcome
from fedmix.sweep.spec import Cell, Sweep
from fedmix.wording import headline_of
from fedmix_common.errors import InputError, StorageError
from fedmix_common.methods.custom import MethodFile

log = logging.getLogger("fedmix")


class Job(Protocol):
    def has_ended(self) -> bool: ...
    def close(self) -> None: ...


class Runner(Protocol):
    def slots(self) -> int: ...
    def start(self, cell: Cell, folder: Path, slot: int) -> Job: ...


def pending_cells(sweep: Sweep, out: Path) -> list[Cell]:
    return [cell for cell in sweep.cells if not read_outcome(out, cell).is_settled]


def try_inputs(cells: list[Cell], out: Path, *, elsewhere: bool = False) -> None:
    """Try each split, model and method once, so that a mistake shows before any run starts."""
    tried, method_file = set(), cache(MethodFile)
    for cell in cells:
        experiment = cell.experiment
        path, method = experiment.data.path, experiment.method
        if elsewhere and path and not Path(path).exists():
            continue  # a cluster's nodes may have data that this machine lacks
        split = (experiment.data, experiment.partition, experiment.personal)
        inputs = repr((split, experiment.model, method.layer))
        try:
            if method.is_custom:
                method_file(method.name).make(method.options)
            if inputs not in tried:
                tried.add(inputs)
                plan_server(experiment, out / cell.name, secrets=Path())
        except InputError as error:
            raise InputError(f"Cell {cell.name}: {error}") from None
        except StorageError:
            pass  # a damaged folder fails its own cell, and no other


def run_cells(
    cells: list[Cell], out: Path, runner: Runner, jobs: int | None = None, stop_at: float = math.inf
) -> None:
    waiting, ended = deque(cells), 0
    running: dict[int, tuple[Cell, Job]] = {}
    slots = min(jobs or runner.slots(), len(cells))
    log.info("Running %d cells, %d at a time, in %s.", len(cells), slots, out)
    try:
        while (waiting or running) and time.monotonic() < stop_at:
            for slot in range(slots):
                if slot in running and running[slot][1].has_ended():
                    cell, job = running.pop(slot)
                    job.close()
                    ended += 1
                    outcome = _describe(read_outcome(out, cell))
                    log.info("[%d/%d] %s: %s", ended, len(cells), cell.name, outcome)
                if slot not in running and waiting:
                    cell = waiting.popleft()
                    running[slot] = cell, runner.start(cell, out / cell.name, slot)
            time.sleep(0.1)
    finally:
        with ThreadPoolExecutor(max(1, len(running))) as closing:
            for _, job in running.values():
                closing.submit(job.close)


def _describe(outcome: Outcome) -> str:
    if outcome.state == "finished":
        return headline_of(outcome.delivered) if outcome.delivered.is_scored else "finished"
    return f"{outcome.state}. {outcome.error or ''}".strip()
