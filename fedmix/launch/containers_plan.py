"""What each worker's container looks like. Nothing here talks to an engine."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest, Mount

from fedmix.launch.command import client_options
from fedmix.launch.user_files import UserFiles, pack_user_files
from fedmix_client.plan import WorkerPlan
from fedmix_common.errors import InputError

GROUP_LABEL = "fedmix.up"
IMAGE_USER = "10001:10001"
GIVEN = Path("/given")  # files that are copied in, since a remote engine cannot mount ours
_GPU_CAPABILITIES = [["gpu", "compute", "utility"]]
_MOST_DEFAULT_CPU_WORKERS = 10  # the default cohort; more would only idle


@dataclass(frozen=True)
class ContainersPlan:
    worker: WorkerPlan  # its data paths are on the engine's machine, and its other files on ours
    state_volume: str
    image: str | None = None
    gpus: str = "auto"
    count: int | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+(,[\w-]+)*", self.gpus):
            raise InputError(f"--gpus takes auto, none or ids such as 0,2, not {self.gpus!r}.")
        if self.worker.data and ((self.count or 1) > 1 or "," in self.gpus):
            raise InputError("A site is exactly one client, so it has one worker and one GPU.")
        if self.user and not re.fullmatch(r"\d+:\d+", self.user):
            raise InputError(f"--user takes UID:GID, such as 1000:1000, not {self.user!r}.")

    @property
    def group(self) -> str:
        return self.worker.name or ("site" if self.worker.data else "worker")

    @property
    def data(self) -> Path | None:
        data = self.worker.data or self.worker.benchmark_data
        return data if isinstance(data, Path) else None

    def with_data_at(self, path: Path) -> "ContainersPlan":
        if self.worker.data:
            return replace(self, worker=replace(self.worker, data=path))
        return replace(self, worker=replace(self.worker, benchmark_data=path))

    @cached_property
    def user_files(self) -> UserFiles:
        return pack_user_files(self.worker.model, self.worker.method)


@dataclass(frozen=True)
class Host:
    """The engine's machine."""

    cores: int
    gpus: dict[str, str] = field(default_factory=dict)  # the UUID of each index
    is_local: bool = True


def gpu_request(device_id: str | None = None) -> DeviceRequest:
    """For that one GPU, or else for all."""
    wanted = {"device_ids": [device_id]} if device_id else {"count": -1}
    return DeviceRequest(driver="nvidia", capabilities=_GPU_CAPABILITIES, **wanted)


def assign_gpus(plan: ContainersPlan, host: Host) -> list[str | None]:
    """Each worker's GPU by its UUID, or None for the CPU."""
    gpus = _chosen_gpus(plan.gpus, host)
    by_cores = min(host.cores // (plan.worker.threads or 1), _MOST_DEFAULT_CPU_WORKERS)
    count = 1 if plan.worker.data else plan.count or len(gpus) or by_cores or 1
    return [gpus[index % len(gpus)] if gpus else None for index in range(count)]


def container_user(plan: ContainersPlan, host: Host) -> str:
    """Private data is often readable only by its owner, so a local worker runs as the caller."""
    is_caller = host.is_local and os.getuid() != 0
    return plan.user or (f"{os.getuid()}:{os.getgid()}" if is_caller else IMAGE_USER)


def container_specs(plan: ContainersPlan, host: Host) -> list[dict[str, Any]]:
    """The arguments of `containers.create`, less the image."""
    user, stem = container_user(plan, host), re.sub(r"[^A-Za-z0-9.-]", "_", plan.group)
    on_gpu = "auto" if plan.gpus == "auto" else "cuda"  # `auto` leaves a GPU that does not work
    mounts = [Mount("/cache", f"fedmix-cache-{user.partition(':')[0]}")]
    if plan.data:
        mounts.append(Mount(_mounted(plan.data), str(plan.data), type="bind", read_only=True))
    if plan.worker.data:
        mounts.append(Mount("/state", plan.state_volume))
    return [
        {
            "name": f"fedmix-{stem}-{number}",
            "command": _command(plan, on_gpu if gpu else "cpu"),
            "labels": {GROUP_LABEL: plan.group},
            "device_requests": [gpu_request(gpu)] if gpu else [],
            "mounts": mounts,
            "user": user,
            "group_add": [gid for gid in os.getgroups() if gid] if host.is_local else [],
            # A worker opens no port, and so reaches whatever its machine does, loopback included.
            "network_mode": "host",
            "init": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges:true"],
        }
        for number, gpu in enumerate(assign_gpus(plan, host), 1)
    ]


def _chosen_gpus(wanted: str, host: Host) -> list[str]:
    if wanted in ("auto", "none"):
        return list(host.gpus.values()) if wanted == "auto" else []
    chosen = [host.gpus.get(gpu, gpu) for gpu in wanted.split(",")]
    if missing := [gpu for gpu in chosen if gpu not in host.gpus.values()]:
        found = ", ".join(host.gpus) or "none; is the NVIDIA Container Toolkit installed?"
        raise InputError(f"The engine has no GPU {missing[0]}. It has {found}")
    return list(dict.fromkeys(chosen))


def _mounted(data: Path) -> str:
    """Keeps the whole path, by which a site's ledger tells its data sets apart."""
    return f"/host{data.as_posix()}"


def _command(plan: ContainersPlan, device: str) -> list[str]:
    """With the paths that the worker's files have inside the container."""
    inside = plan.with_data_at(Path(_mounted(plan.data))) if plan.data else plan
    specs: dict[str, Any] = {
        role: file.spec_in(GIVEN / role) for role, file in plan.user_files.items()
    }
    if plan.worker.policy.peers:
        specs["policy"] = replace(plan.worker.policy, peers=GIVEN / "peers")
    worker = replace(inside.worker, invite=GIVEN / "invite.json", device=device, **specs)
    return ["client", *client_options(worker)]
