"""Workers in containers, on a local or a remote Docker engine."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.models.containers import Container
from docker.models.images import Image

from fedmix.launch.containers_files import archive, given_files, site_state_files
from fedmix.launch.containers_plan import (
    GROUP_LABEL,
    ContainersPlan,
    Host,
    container_specs,
    container_user,
    gpu_request,
)
from fedmix_common.errors import ConflictError, FedmixError, InputError, UnreachableError, error_for
from fedmix_common.wire.address import Address
from fedmix_common.wire.invite import Invite

log = logging.getLogger("fedmix")

_DEFAULT_IMAGES = ("fedmix:cuda", "fedmix:cpu")
_BUILD_CPU = "docker build --tag fedmix:cpu ."
_BUILD_CUDA = "docker build --tag fedmix:cuda --build-arg TORCH=cu130 ."


@contextmanager
def open_engine() -> Iterator[docker.DockerClient]:
    """The engine that DOCKER_HOST or the current context names, or else this machine's."""
    try:
        engine = docker.from_env(use_ssh_client=True)
    except DockerException as error:
        raise UnreachableError(
            f"No Docker engine answers. Start one, or set DOCKER_HOST. {error}"
        ) from None
    with closing(engine):
        try:
            yield engine
        except APIError as error:
            raise FedmixError(f"The Docker engine says: {error.explanation}") from error


def up(engine: docker.DockerClient, plan: ContainersPlan) -> list[Container]:
    """Start all of the plan's workers, or none."""
    invite = Invite.read(plan.worker.invite)
    address = Address.parse(plan.worker.server or invite.address)
    address.check_dialable()
    host = Host(engine.info()["NCPU"], is_local=engine.api.base_url == "http+docker://localhost")
    plan, files = _with_absolute_data(plan, host), given_files(plan)
    earlier = _containers(engine, plan.group)
    if any(container.status not in ("created", "exited", "dead") for container in earlier):
        raise ConflictError(
            f"Workers named {plan.group!r} are already up. End them with `fedmix down`, or choose "
            "another --name."
        )
    image = _image(engine, plan.image)
    if address.is_loopback and host.is_local:
        _check_loopback_is_shared(engine, image, address)
    if plan.gpus != "none":
        host = replace(host, gpus=_find_gpus(engine, image))
    specs = container_specs(plan, host)
    if specs[0]["device_requests"] and image.labels.get("fedmix.torch") == "cpu":
        raise InputError(
            f"The engine has GPUs, but the image has no CUDA. Run `{_BUILD_CUDA}` in fedmix's "
            "source folder, or pass --gpus none."
        )
    for container in earlier:
        container.remove()
    with ExitStack() as undo:
        if plan.worker.data and not _has_volume(engine, plan.state_volume):
            undo.callback(engine.volumes.create(plan.state_volume).remove)
            files |= site_state_files() if host.is_local else {}
        containers = []
        for spec in specs:
            containers.append(container := engine.containers.create(image, **spec))
            undo.callback(container.remove, force=True)
            container.put_archive("/", archive(files, container_user(plan, host)))
            container.start()
        undo.pop_all()
    return containers


def down(engine: docker.DockerClient, group: str | None = None) -> list[Container]:
    """Remove what `up` started. Volumes stay, since a site must never lose its ledger."""
    containers = _containers(engine, group)
    for container in containers:
        container.stop(timeout=5)
        container.remove(force=True)
    return containers


def follow(containers: list[Container], show: Callable[[str], None]) -> None:
    """Show the workers' logs until all have ended, and raise if one failed."""

    def relay(container: Container) -> None:
        for text in container.logs(stream=True, follow=True):
            show(f"{container.name} | {text.decode(errors='replace').rstrip()}")

    relays = [threading.Thread(target=relay, args=(each,), daemon=True) for each in containers]
    for thread in relays:
        thread.start()
    for thread in relays:
        thread.join()
    for container in containers:
        if code := container.wait()["StatusCode"]:
            raise error_for(code, f"{container.name} ended with exit code {code}.")


def _containers(engine: docker.DockerClient, group: str | None) -> list[Container]:
    label = f"{GROUP_LABEL}={group}" if group else GROUP_LABEL
    return list(engine.containers.list(all=True, filters={"label": label}, ignore_removed=True))


def _has_volume(engine: docker.DockerClient, name: str) -> bool:
    return any(volume.name == name for volume in engine.volumes.list())


def _with_absolute_data(plan: ContainersPlan, host: Host) -> ContainersPlan:
    if not plan.data:
        return plan
    if not host.is_local:
        if not plan.data.is_absolute():
            raise InputError(
                f"The engine is remote, so {plan.data} must be an absolute path on its machine."
            )
        return plan
    if not plan.data.exists():
        raise InputError(f"{plan.data} does not exist.")
    return plan.with_data_at(plan.data.resolve())


def _image(engine: docker.DockerClient, name: str | None) -> Image:
    for candidate in [name] if name else _DEFAULT_IMAGES:
        try:
            return engine.images.get(candidate)
        except ImageNotFound:
            continue
    raise InputError(
        f"The engine has no image {name or ' or '.join(_DEFAULT_IMAGES)}. Pull yours, or in "
        f"fedmix's source folder run one of:\n  {_BUILD_CPU}\n  {_BUILD_CUDA}"
    )


def _find_gpus(engine: docker.DockerClient, image: Image) -> dict[str, str]:
    """An engine does not list its GPUs, so ask from inside a container that has them all."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    failed, listing = _probe(
        engine, image, command, device_requests=[gpu_request()], network_mode="none"
    )
    if failed:
        log.info("The engine offers no GPU (%s).", listing.strip())
        return {}
    return dict(line.split(", ") for line in listing.splitlines())


def _check_loopback_is_shared(engine: docker.DockerClient, image: Image, address: Address) -> None:
    """The "host" of Docker Desktop is a virtual machine, and a rootless engine's a namespace."""
    about = engine.info()
    is_desktop = about.get("OperatingSystem") == "Docker Desktop"
    if not is_desktop and "name=rootless" not in (about.get("SecurityOptions") or []):
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:  # the coordinator may not be up yet
        command = ["bash", "-c", f": </dev/tcp/127.0.0.1/{listener.getsockname()[1]}"]
        failed, _ = _probe(engine, image, command, network_mode="host")
    if failed:
        name = "host.docker.internal" if is_desktop else "THIS_MACHINES_ADDRESS"
        setting = " Or enable host networking in Docker Desktop's settings." if is_desktop else ""
        raise InputError(
            f"This engine's containers do not share this machine's loopback, so they cannot reach "
            f"{address}. Start the coordinator with --advertise {name}, and use its new invite."
            f"{setting}"
        )


def _probe(
    engine: docker.DockerClient, image: Image, command: list[str], **options: Any
) -> tuple[bool, str]:
    """Whether `command` fails in a container, and what it says."""
    probe = engine.containers.create(image, entrypoint=command, **options)
    try:
        probe.start()
        return bool(probe.wait()["StatusCode"]), probe.logs().decode()
    except APIError as error:
        return True, str(error.explanation)
    finally:
        probe.remove(force=True)
