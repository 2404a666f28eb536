"""`fedmix.run`: a coordinator with workers of its own."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.data import Dataset

from fedmix.launch.local import LocalWorkers
from fedmix.launch.ray_workers import ray_workers
from fedmix.planning import (
    ExperimentSource,
    OnRound,
    OnStatus,
    RunResult,
    plan_server,
    run_server,
    with_model,
    worker_model,
)
from fedmix_client.plan import WorkerPlan
from fedmix_common.cores import available_cores
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_common.models import ModelFactory
from fedmix_common.storage import cache_dir
from fedmix_server.storage.header import default_folder
from fedmix_server.storage.lock import exclusive
from fedmix_server.trust.secrets import Secrets


def run(
    experiment: ExperimentSource = "demo",
    *,
    out: str | Path | None = None,
    workers: int | None = None,
    threads: int = 1,
    device: str = "auto",
    data: str | Path | Dataset[Any] | None = None,
    model: str | ModelFactory | None = None,
    ray: str | None = None,
    on_round: OnRound | None = None,
    on_status: OnStatus | None = None,
    monitor: str | int | None = None,
    tensorboard: bool = False,
) -> RunResult:
    """Run a benchmark on this machine, or resume the one in `out`.

    `experiment` may be a preset's name or a TOML file. `data` is your own files or a torch Dataset,
    to be split between clients. `model` is a model's name or a factory; a factory cannot be sent to
    another process, so it trains on one worker inside this one. `ray` is the address of a Ray
    cluster to start the workers on. `monitor` is a port for the live page and Prometheus metrics.
    """
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    folder = Path(out) if out else default_folder(experiment)
    with _data_as_files(data, folder) as settings, TemporaryDirectory(prefix="fedmix-") as secrets:
        resolved = with_model(load_experiment(experiment, settings), model)
        if resolved.is_sites_run:
            raise InputError(
                "A sites run needs `fedmix server`, and `fedmix client --data` at each site."
            )
        own_device = device if ray is None or device == "cpu" else "auto"  # its GPUs are elsewhere
        plan = plan_server(resolved, folder, Path(secrets), model, on_round, on_status, own_device)
        worker = WorkerPlan(
            invite=Secrets(plan.secrets).common_invite,
            benchmark_data=Path(resolved.data.path) if resolved.data.path else None,
            model=worker_model(resolved, model),
            method=resolved.method.name if resolved.method.is_custom else None,
            device=device,
            threads=threads,
        )
        if ray is not None:
            with ray_workers(ray, plan, worker, workers) as on_cluster:
                return run_server(on_cluster, monitor, tensorboard)
        with LocalWorkers(worker, workers, resolved.clients_per_round) as local:
            # torch's own count obeys OMP_NUM_THREADS, by which a sweep keeps its runs apart.
            spare = max(1, min(available_cores() - local.count * threads, torch.get_num_threads()))
            plan = replace(plan, threads=spare, settle=0, companion=local.supervise)
            return run_server(plan, monitor, tensorboard)


@contextmanager
def _data_as_files(data: str | Path | Dataset[Any] | None, out: Path) -> Iterator[dict[str, str]]:
    """Settings that name the data. Workers need a Dataset as a file, for as long as the run."""
    if data is None:
        yield {}
    elif isinstance(data, str | os.PathLike):
        yield {"data.source": "files", "data.path": str(data)}
    else:
        from fedmix_common.data.files import save_dataset

        # The path is part of the experiment, so it must be the same when the run resumes.
        copy = cache_dir() / "copies" / hashlib.sha256(bytes(out.resolve())).hexdigest()[:16]
        with exclusive(copy):
            try:
                yield {"data.source": "files", "data.path": str(save_dataset(data, copy))}
            finally:
                shutil.rmtree(copy)
