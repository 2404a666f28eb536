"""`fedmix.run` and `fedmix.serve`: be the coordinator, with or without workers of one's own."""

import hashlib
import logging
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.data import Dataset

from fedmix.event_loop import run_to_end
from fedmix.launch.local import LocalWorkers
from fedmix.launch.ray_workers import ray_workers
from fedmix.report import write_report
from fedmix_client.plan import WorkerPlan
from fedmix_common.cores import available_cores
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment, load_experiment
from fedmix_common.models import ModelFactory, build_model, resolve_factory
from fedmix_common.storage import cache_dir
from fedmix_common.wire.address import Address
from fedmix_server import serving
from fedmix_server.service.listener import choose_addresses
from fedmix_server.storage.lock import exclusive
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.trust.certificates import read_identity
from fedmix_server.trust.location import remember, secrets_folder
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")

ExperimentSource = Experiment | str | Path
OnRound = Callable[[RoundMetrics], None]


@dataclass(frozen=True)
class RunResult:
    folder: Path

    @property
    def metrics(self) -> list[RoundMetrics]:
        return list(RunFolder(self.folder).metrics)

    @property
    def accuracy(self) -> float | None:
        """Of the last round. It is None only if nobody had held-out records."""
        return self.metrics[-1].accuracy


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
) -> RunResult:
    """Run a benchmark on this machine, or resume the one in `out`.

    `experiment` may be a preset's name or a TOML file. `data` is your own files or a torch Dataset,
    to be split between clients. `model` is a model's name or a factory; a factory cannot be sent to
    another process, so it trains on one worker inside this one. `ray` is the address of a Ray
    cluster to start the workers on.
    """
    folder = Path(out) if out else default_folder(experiment)
    with _data_as_files(data, folder) as settings, TemporaryDirectory(prefix="fedmix-") as secrets:
        resolved = with_model(load_experiment(experiment, settings), model)
        if resolved.is_sites_run:
            raise InputError(
                "A sites run needs `fedmix server`, and `fedmix client --data` at each site."
            )
        plan = plan_server(resolved, folder, Path(secrets), model, on_round)
        worker = WorkerPlan(
            invite=Secrets(plan.secrets).common_invite,
            benchmark_data=Path(resolved.data.path) if resolved.data.path else None,
            model=worker_model(resolved, model),
            device=device,
            threads=threads,
        )
        if ray is not None:
            with ray_workers(ray, plan, worker, workers) as on_cluster:
                return run_server(on_cluster)
        with LocalWorkers(worker, workers, resolved.clients_per_round) as crew:
            spare = max(1, available_cores() - crew.count * threads)
            return run_server(
                replace(plan, device=device, threads=spare, settle=0, companion=crew.supervise)
            )


def serve(
    experiment: ExperimentSource = "demo",
    *,
    out: str | Path | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    secrets: str | Path | None = None,
    certificates: str | Path | None = None,
    model: str | ModelFactory | None = None,
    device: str = "auto",
    threads: int = 1,
    on_round: OnRound | None = None,
) -> RunResult:
    """Coordinate a run for workers that join by themselves, or resume the one in `out`.

    Writes `invite.json` in the `secrets` folder. `certificates` is a folder with your own
    `ca.pem`, `certificate.pem` and `key.pem`.
    """
    folder = Path(out) if out else default_folder(experiment)
    resolved = with_model(load_experiment(experiment), model)
    bound, advertised = choose_addresses(listen, advertise)
    identity = read_identity(Path(certificates)) if certificates else None
    kept_in = secrets_folder(folder, Path(secrets) if secrets else None)

    Secrets(kept_in).mark_finished(False)  # now, since loading the data takes a while

    async def announce(keys: Secrets, address: Address) -> None:
        remember(folder, keys.folder)
        log.info("Listening for workers at %s. %s", address, _how_to_join(resolved, keys))

    return run_server(
        replace(
            plan_server(resolved, folder, kept_in, model, on_round),
            listen=bound,
            advertise=advertised,
            identity=identity,
            device=device,
            threads=min(threads, available_cores()),
            companion=announce,
        )
    )


def default_folder(experiment: ExperimentSource) -> Path:
    name = experiment.data.source if isinstance(experiment, Experiment) else Path(experiment).stem
    return Path("runs") / name


def plan_server(
    experiment: Experiment,
    out: Path,
    secrets: Path,
    model: str | ModelFactory | None = None,
    on_round: OnRound | None = None,
) -> serving.ServerPlan:
    """Load the data and try the model, so that a mistake shows before anything has started."""
    RunFolder(out).check_usable(experiment)
    spec = worker_model(experiment, model)
    factory = resolve_factory(spec) if isinstance(spec, str) else spec
    path = Path(experiment.data.path) if experiment.data.path else None
    if path and not path.exists():
        raise InputError(f"data.path is {path}, which does not exist.")
    benchmark = None if experiment.is_sites_run else load_benchmark(experiment, path)
    if benchmark:
        build_model(experiment, benchmark.schema, factory)
    return serving.ServerPlan(
        experiment,
        benchmark,
        out,
        secrets,
        listen=Address("127.0.0.1", 0),
        factory=factory,
        on_round=on_round or serving.ServerPlan.on_round,
        on_end=write_report,
    )


def run_server(plan: serving.ServerPlan) -> RunResult:
    with _threads_restored():
        run_to_end(serving.serve(plan))
    return RunResult(plan.out)


def with_model(experiment: Experiment, model: str | ModelFactory | None) -> Experiment:
    if model is None:
        return experiment
    return load_experiment(
        experiment, {"model.name": model if isinstance(model, str) else "custom"}
    )


def worker_model(
    experiment: Experiment, model: str | ModelFactory | None
) -> str | ModelFactory | None:
    """What a worker must be given as its own `model`."""
    if callable(model):
        return model
    if experiment.model.name == "custom":
        raise InputError("This experiment's model is a factory from Python. Pass it as model=.")
    return experiment.model.name if experiment.model.is_custom else None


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


def _how_to_join(experiment: Experiment, secrets: Secrets) -> str:
    if not secrets.common_invite.exists():
        return "Each site joins with its own invite, from `fedmix invite`."
    words = ["fedmix", "client", "--invite", str(secrets.common_invite)]
    if experiment.is_sites_run:
        words += ["--data", "PATH"]
    elif experiment.data.path:
        words += ["--benchmark-data", experiment.data.path]
    if experiment.model.is_custom:
        name = experiment.model.name
        words += ["--model", "FILE.py:make" if name == "custom" else name]
    return f"Copy the invite to each machine, and run:\n  {shlex.join(words)}"


@contextmanager
def _threads_restored() -> Iterator[None]:
    """The coordinator's threads set torch's thread count, which the caller's program shares."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)
