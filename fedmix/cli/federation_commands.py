"""`fedmix run`, `server` and `client`."""

import logging
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fedmix
from fedmix.cli import options
from fedmix.cli.console import outlive_terminal, progress_view, show_log
from fedmix.cli.result import print_result
from fedmix.cli.worker_options import built_by, worker_plan
from fedmix_client.plan import WorkerPlan


def run(
    experiment: options.ExperimentArgument = "demo",
    settings: options.Settings = None,
    workers: Annotated[
        int | None, Option(min=1, help="Worker processes.", show_default="one a GPU, or one a core")
    ] = None,
    threads: Annotated[int, Option(min=1, help="Threads of each worker.")] = 1,
    device: options.Device = "auto",
    out: options.Out = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Start the workers on this Ray cluster.")
    ] = None,
    monitor: options.Monitor = None,
    tensorboard: options.TensorBoard = False,
) -> None:
    """Run a coordinator and its workers on this machine."""
    where = {"workers": workers, "threads": threads, "device": device, "ray": ray}
    _coordinate("run", experiment, settings, out, monitor=monitor, tensorboard=tensorboard, **where)


def server(
    experiment: options.ExperimentArgument = "demo",
    settings: options.Settings = None,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Where to listen. 0.0.0.0 opens IPv6 as well.",
            show_default="127.0.0.1:8470, or every interface with --advertise",
        ),
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The address that workers dial.")
    ] = None,
    out: options.Out = None,
    secrets: options.SecretsFolder = None,
    certificates: Annotated[
        Path | None, Option(metavar="DIR", help="Your own ca.pem, certificate.pem and key.pem.")
    ] = None,
    device: options.Device = "auto",
    threads: Annotated[int, Option(min=1, help="Threads for evaluation.")] = 1,
    monitor: options.Monitor = None,
    tensorboard: options.TensorBoard = False,
) -> None:
    """Coordinate a run for workers that join with its invite."""
    _coordinate(
        *("serve", experiment, settings, out),
        listen=listen,
        advertise=advertise,
        secrets=secrets,
        certificates=certificates,
        device=device,
        threads=threads,
        monitor=monitor,
        tensorboard=tensorboard,
    )


def _coordinate(
    function: str, source: str, settings: list[str] | None, out: Path | None, **given: Any
) -> None:
    """Call `fedmix.run` or `fedmix.serve`. The view is up while their module imports torch."""
    from fedmix_server.storage.header import as_stored, default_folder

    folder = out or default_folder(source)
    experiment = as_stored(options.experiment_from(source, settings), folder)
    outlive_terminal()
    show_log()
    with progress_view(experiment.rounds) as callbacks:
        result = getattr(fedmix, function)(experiment, out=folder, **given, **callbacks)
    print_result(result)


@built_by("plan", worker_plan)
def client(
    plan: WorkerPlan,
    device: options.Device = "auto",
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
) -> None:
    """Work for a coordinator: as a site with --data, or else on its benchmark."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread a core
    from fedmix.joining import run_worker

    outlive_terminal()
    show_log(logging.ERROR if supervised else logging.INFO)  # the coordinator reports for it
    if supervised:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    run_worker(replace(plan, device=device, owns_process=True))


def _exit_with_supervisor() -> None:
    os.read(0, 1)  # returns when the supervisor's end of the pipe closes, however it died
    os._exit(1)
