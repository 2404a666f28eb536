"""One run's workers, on a Ray cluster. They dial the coordinator as any worker does."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedmix.launch.local import LocalWorkers
from fedmix.launch.ray_cluster import (
    CLIENT_SCHEME,
    connected,
    demand_for,
    describe_loss,
    warn_of_unusable_gpu,
)
from fedmix.launch.user_files import UserFiles, pack_user_files, unpack_user_files
from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import FedmixError, InputError, WorkerError
from fedmix_common.storage import write_atomically
from fedmix_common.wire.address import Address
from fedmix_server.serving import ServerPlan
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")


@contextmanager
def ray_workers(
    address: str, server: ServerPlan, worker: WorkerPlan, count: int | None
) -> Iterator[ServerPlan]:
    """Yields the plan of a coordinator on this node, whose workers are on the cluster."""
    if address.startswith(CLIENT_SCHEME):
        raise InputError(
            "Workers must dial the coordinator, so run this on a node of the cluster, "
            f"with --ray auto. Only `fedmix sweep` takes a {CLIENT_SCHEME} address."
        )
    if callable(worker.model):
        raise InputError('A factory cannot be sent to Ray. Pass model="FILE.py:make".')
    files = pack_user_files(worker.model, worker.method)
    with connected(address) as nodes:
        import ray

        demand = demand_for(worker.device, worker.threads or 1, nodes)
        warn_of_unusable_gpu(demand)
        count = count or min(server.experiment.clients_per_round, demand.room)
        tasks: list[Any] = []

        async def supervise(secrets: Secrets, _address: Address) -> None:
            log.info("Asking Ray for %d workers. Its nodes have room for %d.", count, demand.room)
            start = ray.remote(**demand.options)(_work).remote
            invite = secrets.common_invite.read_text(encoding="utf-8")
            plan = replace(worker, device=demand.device)
            tasks.extend(start(plan, invite, files) for _ in range(count - len(tasks)))
            for ending in asyncio.as_completed([asyncio.wrap_future(t.future()) for t in tasks]):
                try:
                    reason = await ending
                except ray.exceptions.RayError as error:
                    reason = describe_loss(error)
                log.debug("A worker on Ray has stopped. %s", reason)
            raise WorkerError(f"No worker is left on the Ray cluster. {reason}")

        host = ray.util.get_node_ip_address()
        try:
            yield replace(
                server,
                listen=Address("::" if ":" in host else "0.0.0.0", 0),
                advertise=Address(host, 0),
                settle=0,
                companion=supervise,
            )
        finally:
            for task in tasks:
                ray.cancel(task)
            if tasks:
                ray.wait(tasks, num_returns=len(tasks), timeout=10)


def _work(plan: WorkerPlan, invite: str, files: UserFiles) -> str:
    """Runs on a node, until its worker stops. Returns the reason."""
    import ray

    node = f"On node {ray.util.get_node_ip_address()}"
    if plan.benchmark_data and not plan.benchmark_data.exists():
        return f"{node}, {plan.benchmark_data} does not exist. Every node needs data.path."
    with TemporaryDirectory(prefix="fedmix-") as folder:
        specs: dict[str, Any] = unpack_user_files(files, Path(folder))
        plan = replace(plan, invite=Path(folder) / "invite.json", **specs)
        write_atomically(plan.invite, invite, secret=True)
        try:
            with LocalWorkers(plan, count=1, cohort=1) as worker:
                asyncio.run(worker.supervise())
        except FedmixError as error:
            return f"{node}: {error}"
    return f"{node}, the worker has left."
