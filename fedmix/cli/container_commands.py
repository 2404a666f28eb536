"""`fedmix up` and `down`."""

from typing import Annotated

from typer import Option

from fedmix.cli.console import show_log
from fedmix.cli.worker_options import built_by, worker_plan
from fedmix_client.plan import WorkerPlan


@built_by("worker", worker_plan)
def up(
    worker: WorkerPlan,
    gpus: Annotated[
        str, Option(metavar="IDS", help="auto, none, or indices or UUIDs such as 0,2.")
    ] = "auto",
    workers: Annotated[
        int | None, Option(min=1, help="Containers.", show_default="one a GPU, or one a core")
    ] = None,
    image: Annotated[
        str | None,
        Option(help="An image that the engine has.", show_default="fedmix:cuda or fedmix:cpu"),
    ] = None,
    user: Annotated[
        str | None,
        Option(metavar="UID:GID", help="Who reads the data.", show_default="you, if local"),
    ] = None,
    state_volume: Annotated[
        str, Option(metavar="NAME", help="The volume that keeps a site's ledger.")
    ] = "fedmix-state",
    follow: Annotated[
        bool, Option("--follow", help="Show the workers' logs, and end when they do.")
    ] = False,
) -> None:
    """Start workers in containers, one a GPU, on the engine that DOCKER_HOST names."""
    from fedmix.launch import containers
    from fedmix.launch.containers_plan import ContainersPlan

    show_log()
    plan = ContainersPlan(worker, state_volume, image, gpus, workers, user)
    with containers.open_engine() as engine:
        started = containers.up(engine, plan)
        for container in started:
            requests = container.attrs["HostConfig"]["DeviceRequests"]
            device = requests[0]["DeviceIDs"][0] if requests else "the CPU"
            print(f"Started {container.name} on {device}.", flush=True)
        if follow:
            containers.follow(started, lambda line: print(f"{line}\n", end="", flush=True))
        else:
            print(f"Watch with `docker logs -f {started[0].name}`, and end with `fedmix down`.")


def down(
    name: Annotated[
        str | None, Option(help="Only the workers of this --name.", show_default="all")
    ] = None,
) -> None:
    """Remove the containers that `fedmix up` started. A site's ledger is kept."""
    from fedmix.launch import containers

    with containers.open_engine() as engine:
        removed = containers.down(engine, name)
    print("\n".join(f"Removed {container.name}." for container in removed) or "No workers are up.")
