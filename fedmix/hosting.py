"""`fedmix.serve`: a coordinator for workers that join by themselves."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from fedmix.planning import (
    ExperimentSource,
    OnRound,
    OnStatus,
    RunResult,
    plan_server,
    run_server,
    with_model,
)
from fedmix_common.cores import available_cores
from fedmix_common.experiment import Experiment, load_experiment
from fedmix_common.models import ModelFactory
from fedmix_common.wire.address import Address
from fedmix_server.service.listener import choose_addresses
from fedmix_server.storage.header import default_folder
from fedmix_server.trust.certificates import read_identity
from fedmix_server.trust.location import remember, secrets_folder
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")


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
    on_status: OnStatus | None = None,
    monitor: str | int | None = None,
    tensorboard: bool = False,
) -> RunResult:
    """Coordinate a run for workers that join by themselves, or resume the one in `out`.

    Writes `invite.json` in the `secrets` folder. `certificates` is a folder with your own
    `ca.pem`, `certificate.pem` and `key.pem`. `monitor` is a port for the live page and Prometheus
    metrics.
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
            plan_server(resolved, folder, kept_in, model, on_round, on_status, device),
            listen=bound,
            advertise=advertised,
            identity=identity,
            threads=min(threads, available_cores()),
            companion=announce,
        ),
        monitor,
        tensorboard,
    )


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
    if experiment.method.is_custom:
        words += ["--method", experiment.method.name]
    return f"Copy the invite to each machine, and run:\n  {shlex.join(words)}"
