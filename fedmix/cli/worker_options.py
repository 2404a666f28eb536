"""A worker's options, which `client` and `up` take, and a site's, which `inspect` takes too."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedmix.cli import options
from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_common.masking import MIN_RECORDS


def built_by(name: str, build: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """Give a command the options of `build` in place of its parameter `name`, which they make."""
    group = inspect.signature(build).parameters

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def expanded(**given: Any) -> Any:
            built = build(**{key: given.pop(key) for key in group})
            return command(**given, **{name: built})

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for each in (group.values() if own.name == name else [own])
        ]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate


def _privacy(text: str, *flag: str) -> Any:
    return Option(*flag, help=text, rich_help_panel="A site's privacy")


def site_policy(
    min_group: Annotated[
        int, _privacy("Share nothing that rests on fewer records.")
    ] = SitePolicy.min_group,
    min_sites: Annotated[
        int,
        _privacy("Join no sum of fewer sites. With 1, the coordinator may see this site's own."),
    ] = SitePolicy.min_sites,
    min_records: Annotated[
        int | None,
        _privacy(
            "Join no sum of updates of fewer records, less the largest other site's: "
            f"{MIN_RECORDS} by default, or 0 with a lower --min-sites."
        ),
    ] = None,
    peers: Annotated[
        Path | None, _privacy("Sum only with the sites whose `fedmix identity` lines are here.")
    ] = None,
    epsilon: Annotated[
        float | None, _privacy("The privacy budget for all that leaves this site, over all runs.")
    ] = None,
    delta: Annotated[float, _privacy("The delta of that budget.")] = SitePolicy.delta,
    allow_rehearsal: Annotated[
        bool,
        _privacy("Consent to the signed sums that means.rehearse needs.", "--allow-rehearsal"),
    ] = False,
    allow_hidden_means: Annotated[
        bool,
        _privacy("Consent to sending hidden-state means in every round.", "--allow-hidden-means"),
    ] = False,
    allow_new_release: Annotated[
        bool,
        _privacy(
            "Consent to sending means that differ from those sent before.", "--allow-new-release"
        ),
    ] = False,
) -> SitePolicy:
    return SitePolicy(
        *(min_group, epsilon, delta, allow_hidden_means, allow_new_release),
        min_sites=min_sites,
        min_records=min_records,
        peers=peers,
        allow_rehearsal=allow_rehearsal,
    )


@built_by("policy", site_policy)
def worker_plan(
    *,
    invite: Annotated[Path, Option(metavar="FILE", help="The invite from the coordinator.")],
    server: options.Server = None,
    data: options.SiteData = None,
    benchmark_data: Annotated[
        Path | None, Option(metavar="PATH", help="This machine's copy of a benchmark's data.")
    ] = None,
    name: Annotated[str | None, Option(help="What the coordinator calls this worker.")] = None,
    model: options.Model = None,
    method: Annotated[
        str | None, Option(metavar="SPEC", help="The run's custom method, as FILE.py:CLASS.")
    ] = None,
    threads: Annotated[
        int | None,
        Option(min=1, help="CPU threads.", show_default="1, or a site's share of the cores"),
    ] = None,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long to keep dialling without progress.")
    ] = WorkerPlan.patience,
    await_extension: Annotated[
        bool,
        Option(
            "--await-extension", help="If the run has already finished, wait until it is extended."
        ),
    ] = False,
    settings: options.Reading = None,
    policy: SitePolicy,
) -> WorkerPlan:
    return WorkerPlan(
        *(invite, server, data, benchmark_data, name, model, "auto", threads, policy, wait),
        method=method,
        await_extension=await_extension,
        settings=options.keys_from(settings),
    )
