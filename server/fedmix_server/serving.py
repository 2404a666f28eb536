"""Puts a coordinator together, and ends it in the right order."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedmix_common.audit import AuditLog
from fedmix_common.data.records import Benchmark
from fedmix_common.devices import open_device, use_threads
from fedmix_common.errors import DivergedError, FedmixError, StorageError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import for_head
from fedmix_common.methods.custom import MethodFile, tracing_mistakes
from fedmix_common.models import ModelFactory
from fedmix_common.pretrained.forms import FindBackbone, for_whole_model, no_backbone
from fedmix_common.wire.address import Address
from fedmix_server.coordinator import Coordinator
from fedmix_server.population.adoption import BudgetWanted
from fedmix_server.population.base import Population
from fedmix_server.population.benchmark import BenchmarkPopulation
from fedmix_server.population.roster import expected_sites
from fedmix_server.population.sites import SitesPopulation
from fedmix_server.progress.monitor import Monitor
from fedmix_server.progress.status import RunStatus
from fedmix_server.service.listener import listening
from fedmix_server.service.servicer import Servicer
from fedmix_server.storage.lock import exclusive
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import REPORT_FILE, RunFolder
from fedmix_server.trust.certificates import Identity
from fedmix_server.trust.secrets import Secrets
from fedmix_server.workers.dispatcher import Dispatcher

log = logging.getLogger("fedmix")

_RELEASE_SECONDS = 3600.0  # for a site on a slow link to take the last model; a dead one is dropped
_MOST_PLATFORMS = 100


@dataclass(frozen=True)
class ServerPlan:
    experiment: Experiment
    benchmark: Benchmark | None  # None in a sites run
    out: Path
    secrets: Path
    listen: Address
    fingerprint: str = ""  # of the data that the coordinator holds
    advertise: Address | None = None
    find_backbone: FindBackbone = no_backbone  # in a sites run
    head: "ServerPlan | None" = None  # the run that comes before tuning; only its data counts
    identity: Identity | None = None  # the user's own certificates
    factory: ModelFactory | None = None
    method_file: MethodFile | None = None
    device: str = "auto"  # for evaluation
    threads: int = 1
    settle: float = 3.0  # seconds without a new worker before the run starts, and before it leaves
    on_round: Callable[[RoundMetrics], None] = lambda metrics: None
    on_status: Callable[[RunStatus], None] = lambda status: None  # on the event loop
    on_end: Callable[[RunFolder], None] = lambda folder: None  # before workers are released
    # Runs beside the rounds once the port is open. An error in it ends the run.
    companion: Callable[[Secrets, Address], Coroutine[Any, Any, None]] | None = None


async def serve(plan: ServerPlan) -> None:
    try:
        await _serve_whole(plan)
    except BudgetWanted as wanted:  # workers dial again, as after any restart
        experiment = wanted.applied_to(plan.experiment)
        log.info(
            "For %s, the run takes on a privacy budget of epsilon %g. All sites then add noise.",
            *(wanted.sites, experiment.privacy.epsilon),
        )
        head = plan.head and replace(plan.head, experiment=for_head(experiment))
        listen = plan.listen._replace(port=plan.listen.port or wanted.port)
        plan = replace(plan, experiment=experiment, head=head, listen=listen)
        RunFolder(plan.out).update(adopted=wanted.keys)
        await _serve_whole(plan)


async def _serve_whole(plan: ServerPlan) -> None:
    folder = RunFolder(plan.out)
    expected = expected_sites(plan.experiment, folder)  # before the new quorum is stored
    with folder.opened(plan.experiment, plan.fingerprint):
        if plan.head:
            plan = await _after_head(plan, plan.head, folder)
        await _serve(plan, folder, expected, is_last=True)


async def _after_head(plan: ServerPlan, head: ServerPlan, folder: RunFolder) -> ServerPlan:
    """The head has a run of its own. Workers then dial again, as after any restart."""
    experiment, first = head.experiment, folder.head
    expected = expected_sites(experiment, first)
    with first.opened(experiment, head.fingerprint):
        if not first.is_finished(experiment):
            log.info("First the head is trained, in %s.", first.path)
            data = replace(plan, experiment=experiment, benchmark=head.benchmark, out=first.path)
            port = await _serve(
                replace(data, on_round=head.on_round), first, expected, is_last=False
            )
            plan = replace(plan, listen=plan.listen._replace(port=plan.listen.port or port))
            log.info("The head is trained, and tuning begins.")
    if not folder.info().data_schema:
        folder.update(data_schema=for_whole_model(first.schema()))
    return plan


async def _serve(plan: ServerPlan, folder: RunFolder, expected: int, *, is_last: bool) -> int:
    """Returns the port that workers were told."""
    experiment, secrets = plan.experiment, Secrets(plan.secrets)
    with ExitStack() as stack:
        identity = plan.identity or secrets.own_identity()
        secrets.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(exclusive(secrets.private))
        computing = stack.enter_context(_thread(1))  # the initial weights can depend on the count
        recording = stack.enter_context(_thread(plan.threads))
        info = folder.info()
        audit = secrets.audit if experiment.is_sites_run else AuditLog(None)
        dispatcher = Dispatcher(info.id, secrets, computing, audit.about(run=info.id))
        population: Population = (
            BenchmarkPopulation(experiment, dispatcher, plan.benchmark, plan.settle)
            if plan.benchmark
            else SitesPopulation(experiment, dispatcher, folder, expected, plan.find_backbone)
        )
        servicer = Servicer(population, secrets, info.method, _platform_keeper(folder, experiment))
        is_finished = folder.is_finished(experiment)
        if is_finished:
            dispatcher.say_farewell(None)
        secrets.mark_finished(is_finished)
        async with listening(servicer, secrets, identity, plan.listen, plan.advertise) as address:
            if is_finished:
                log.info("The run in %s has already finished.", plan.out)
                if not (folder.path / REPORT_FILE).exists():
                    await dispatcher.compute(plan.on_end, folder)
            else:
                coordinator = Coordinator(population, folder, recording)
                try:
                    await _train(plan, folder, coordinator, dispatcher, secrets, address)
                except BudgetWanted as wanted:
                    wanted.port = address.port
                    raise
                except FedmixError as error:
                    await _end_in_failure(plan, folder, dispatcher, error)
                    raise
                folder.end("finished")
                await dispatcher.compute(plan.on_end, folder)
                if not is_last:
                    return address.port
                secrets.mark_finished(True)
                dispatcher.say_farewell(None)
            await _release(dispatcher, lambda: servicer.last_arrival + plan.settle)
            return address.port


async def _train(
    plan: ServerPlan,
    folder: RunFolder,
    coordinator: Coordinator,
    dispatcher: Dispatcher,
    secrets: Secrets,
    address: Address,
) -> None:
    async def accompany() -> None:
        try:
            if plan.companion:
                await plan.companion(secrets, address)
        except Exception as error:
            dispatcher.abort(error)

    def on_round(metrics: RoundMetrics) -> None:
        monitor.observe(metrics)
        plan.on_round(metrics)

    monitor = Monitor(plan.experiment, folder, dispatcher)
    device = await dispatcher.compute(open_device, plan.device)
    companion = asyncio.create_task(accompany())
    try:
        async with monitor.publishing(plan.on_status):
            if plan.benchmark:
                await dispatcher.compute(folder.details.save_split, plan.benchmark)
            with tracing_mistakes(plan.method_file):
                await coordinator.run(plan.factory, plan.method_file, device, on_round)
    finally:
        companion.cancel()


async def _end_in_failure(
    plan: ServerPlan, folder: RunFolder, dispatcher: Dispatcher, error: FedmixError
) -> None:
    if isinstance(error, StorageError):
        return  # the workers wait, and go on once the disk is put right and the run is resumed
    with suppress(StorageError):
        state = "diverged" if isinstance(error, DivergedError) else "failed"
        folder.end(state, str(error))
        if folder.metrics.count():
            await dispatcher.compute(plan.on_end, folder)
    dispatcher.say_farewell(type(error)(f"The run has ended. {error}"))
    await _release(dispatcher, lambda: 0.0)


async def _release(dispatcher: Dispatcher, not_before: Callable[[], float]) -> None:
    """Stay until every worker has heard that the run is over."""
    clock = dispatcher.registry.clock
    give_up_at = clock() + _RELEASE_SECONDS
    while clock() < not_before() or (dispatcher.registry.present and clock() < give_up_at):
        await asyncio.sleep(0.02)


def _thread(torch_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=use_threads, initargs=(torch_threads,))


def _platform_keeper(folder: RunFolder, experiment: Experiment) -> Callable[[str], None]:
    platforms = folder.info().platforms

    def keep(platform: str) -> None:
        if platform in platforms or len(platforms) >= _MOST_PLATFORMS:
            return
        if platforms and not experiment.is_sites_run:
            log.warning(
                "Workers differ (%s; %s), so the weights will depend on which trains which client.",
                *(platforms[0], platform),
            )
        platforms.append(platform)
        with suppress(StorageError):  # the next checkpoint reports a full disk
            folder.update(platforms=platforms)

    return keep
