"""A connection to a Ray cluster, and what each process on it asks for."""

import logging
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec

from fedmix_common.devices import usable_gpus
from fedmix_common.errors import InputError, UnreachableError
from fedmix_common.wire.address import Address

log = logging.getLogger("fedmix")

CLIENT_SCHEME = "ray://"
_HEAD_PORT, _CLIENT_PORT = 6379, 10001


@dataclass(frozen=True)
class Demand:
    """One process's share of a cluster."""

    gpus: int
    cpus: int
    room: int  # how many such processes the cluster holds now
    device: str  # Ray shows a process only the GPU that it was given

    @property
    def options(self) -> dict[str, int]:
        return {"num_gpus": self.gpus, "num_cpus": self.cpus}


def demand_for(device: str, cores: int, nodes: list[dict[str, float]]) -> Demand:
    """A GPU each, or `cores` CPUs each where the nodes have no GPU."""
    if not re.fullmatch("auto|cpu|cuda", device):
        raise InputError(f"With --ray, --device takes auto, cpu or cuda, not {device!r}.")
    gpus = 0 if device == "cpu" else sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus:
        return Demand(gpus=1, cpus=0, room=gpus, device=device)
    if device == "cuda":
        raise InputError("--device cuda is not available: the Ray cluster has no GPU.")
    if not (room := sum(int(node.get("CPU", 0)) // cores for node in nodes)):
        raise InputError(
            f"No node of the Ray cluster offers a GPU or {cores} CPUs. "
            "Start one, or lower --workers or --threads."
        )
    return Demand(gpus=0, cpus=cores, room=room, device="cpu")


def warn_of_unusable_gpu(demand: Demand) -> None:
    """Ray counts GPUs without trying them, and what a node logs does not reach this terminal."""
    import ray

    if demand.device != "auto":
        return
    with suppress(ray.exceptions.RayError):  # a lost node is dealt with when it has real work
        if problem := ray.get(ray.remote(**demand.options)(_gpu_problem).remote()):
            log.warning("A node of the Ray cluster will train on its CPU. %s", problem)


def _gpu_problem() -> str:
    try:
        usable_gpus("cuda")
    except InputError as error:
        return str(error)
    return ""


@contextmanager
def connected(address: str) -> Iterator[list[dict[str, float]]]:
    """Yields the resources of each live node. A connection that the caller made is kept."""
    if not find_spec("ray"):
        raise InputError("--ray needs Ray. Install it with: pip install ray")
    import ray

    is_ours = not ray.is_initialized()
    if is_ours:
        _connect(address)
    try:
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    finally:
        if is_ours:
            ray.shutdown()


def describe_loss(error: Exception) -> str:
    """Ray's account of a lost process ends with the cause, after a traceback."""
    return str(error).strip().rpartition("\n")[2]


def _connect(address: str) -> None:
    import ray

    if address != "auto":
        address = _answering(address)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        advice = "" if address.startswith(CLIENT_SCHEME) else " Run this on one of its nodes."
        raise UnreachableError(
            f"Cannot join the Ray cluster at {address}.{advice} {describe_loss(error)}"
        ) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_term)  # Ray's own handler would skip our cleaning up


def _answering(address: str) -> str:
    """The address with its port. Ray itself would dial a wrong one for minutes."""
    scheme = CLIENT_SCHEME if address.startswith(CLIENT_SCHEME) else ""
    head = Address.parse(address.removeprefix(scheme), _CLIENT_PORT if scheme else _HEAD_PORT)
    try:
        socket.create_connection(head, timeout=10).close()
    except OSError as error:
        raise UnreachableError(
            f"No Ray cluster answers at {head}: {error.strerror or error}. "
            "Give the address that `ray start --head` printed."
        ) from None
    return f"{scheme}{head}"
