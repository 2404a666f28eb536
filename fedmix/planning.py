"""What `run` and `serve` share: from a user's arguments to a coordinator, and its result."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from fedmix.event_loop import Errands, run_to_end
from fedmix.monitoring.attaching import observed
from fedmix.report import try_report
from fedmix.wording import caveats_of
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.files.listing import list_files
from fedmix_common.devices import open_device
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment, load_experiment
from fedmix_common.experiment.auto import for_head
from fedmix_common.methods.base import overrides
from fedmix_common.methods.custom import MethodFile
from fedmix_common.models import ModelFactory, build_model, resolve_factory
from fedmix_common.pretrained.features import Hardware
from fedmix_common.wire.address import Address
from fedmix_server import serving
from fedmix_server.pretrained.finding import Backbones
from fedmix_server.progress.status import RunStatus
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.header import as_stored
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder

log = logging.getLogger("fedmix")
ExperimentSource = Experiment | str | Path
OnRound = Callable[[RoundMetrics], None]
OnStatus = Callable[[RunStatus], None]


@dataclass(frozen=True)
class RunResult:
    folder: Path

    @property
    def metrics(self) -> list[RoundMetrics]:
        return list(RunFolder(self.folder).metrics)

    @property
    def delivered(self) -> RoundMetrics:
        """Of the round whose model the run gives: the best, or else the last."""
        return RunFolder(self.folder).delivered_metrics()

    @property
    def accuracy(self) -> float | None:
        """Of that round. It is None for a regression, or if nobody had held-out records."""
        return self.delivered.accuracy


def plan_server(
    experiment: Experiment,
    out: Path,
    secrets: Path,
    model: str | ModelFactory | None = None,
    on_round: OnRound | None = None,
    on_status: OnStatus | None = None,
    device: str = "auto",
) -> serving.ServerPlan:
    """Load the data and try the model, so that a mistake shows before anything has started."""
    RunFolder(out).check_usable(experiment := as_stored(experiment, out))
    spec = worker_model(experiment, model)
    factory = resolve_factory(spec) if isinstance(spec, str) else spec
    method_file = MethodFile(experiment.method.name) if experiment.method.is_custom else None
    if method_file and overrides(method_file.make(experiment.method.options), "aggregate"):
        _explain_recipe(experiment)
    path = Path(experiment.data.path) if experiment.data.path else None
    if path and not path.exists():
        raise InputError(f"data.path is {path}, which does not exist.")
    backbones = Backbones(experiment, RunFolder(out))
    plan = serving.ServerPlan(
        experiment,
        None,
        out,
        secrets,
        listen=Address("127.0.0.1", 0),
        fingerprint=_digest_of(path) if path and experiment.is_sites_run else "",
        find_backbone=backbones,
        factory=factory,
        method_file=method_file,
        device=device,
        on_end=try_report,
    )
    head = None
    if experiment.model.is_tuned and not experiment.model.weights:
        first = RunFolder(out).head
        first.check_usable(before := as_stored(for_head(experiment), first.path))
        head = _with_data(replace(plan, experiment=before), path)
    return replace(
        _with_data(plan, path),
        head=head,
        on_round=on_round or serving.ServerPlan.on_round,
        on_status=on_status or serving.ServerPlan.on_status,
    )


def _with_data(plan: serving.ServerPlan, path: Path | None) -> serving.ServerPlan:
    if (experiment := plan.experiment).is_sites_run:
        return plan
    hardware = Hardware(open_device(plan.device)) if experiment.model.follows_data else None
    benchmark = load_benchmark(experiment, path, plan.find_backbone, hardware)
    build_model(experiment, benchmark.schema, plan.factory)
    return replace(plan, benchmark=benchmark, fingerprint=benchmark.fingerprint)


def run_server(
    plan: serving.ServerPlan, monitor: str | int | None = None, tensorboard: bool = False
) -> RunResult:
    errands = Errands()
    if plan.on_round is not serving.ServerPlan.on_round:
        plan = replace(plan, on_round=partial(errands.call, plan.on_round))
    with _threads_restored(), observed(plan, monitor, tensorboard) as plan:
        run_to_end(serving.serve(plan), errands)
    for caveat in caveats_of(read_status(plan.out)):
        log.warning("%s", caveat)
    if plan.head:
        _compare_with_head(RunFolder(plan.out))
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


def _explain_recipe(experiment: Experiment) -> None:
    if experiment.recipe == "tuned":
        log.info(
            "The default recipe adds momentum and a moving average to what aggregate returns, as "
            "it does for every method. To leave it as it is, --set recipe=plain."
        )


def _compare_with_head(folder: RunFolder) -> None:
    tuned, head = (each.delivered_metrics().validation_loss for each in (folder, folder.head))
    if tuned is not None and head is not None:
        verdict = "Tuning helped" if tuned < head else f"Use the run in {folder.head.path}"
        log.info(
            "%s: the validation loss is %.4f, and was %.4f with the head alone.",
            verdict,
            tuned,
            head,
        )


def _digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in list_files(path) if path.is_dir() else [path]:
        digest.update(bytes(file.relative_to(path)))
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


@contextmanager
def _threads_restored() -> Iterator[None]:
    """The coordinator's threads set torch's thread count, which the caller's program shares."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)
