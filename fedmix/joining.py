"""`fedmix.join`: be a worker."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmix.event_loop import run_to_end
from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_client.worker import work
from fedmix_common.errors import InputError

if TYPE_CHECKING:
    from fedmix_common.data.files import DataSource
    from fedmix_common.models import ModelFactory


def join(
    invite: str | Path,
    *,
    data: "str | DataSource | None" = None,
    model: "str | ModelFactory | None" = None,
    method: str | None = None,
    name: str | None = None,
    server: str | None = None,
    benchmark_data: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    policy: SitePolicy | None = None,
    wait: float = WorkerPlan.patience,
    await_extension: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Work for the coordinator that wrote `invite`, until its run has finished.

    With `data`, a path or a torch Dataset, this worker is a site, and `policy` holds its privacy
    rules. `model` is a factory or `FILE.py:NAME`, for runs that train a custom model. `wait` is
    how many seconds to keep dialling while the run makes no progress. With `await_extension`, a
    run that has already finished is dialled until it is extended. `settings` say how the
    site's files were saved, as `{"data.encoding": "cp1252"}`.
    """
    run_worker(
        WorkerPlan(
            invite=Path(invite),
            server=server,
            data=Path(data) if isinstance(data, str | os.PathLike) else data,
            benchmark_data=Path(benchmark_data) if benchmark_data else None,
            name=name,
            model=model,
            method=method,
            device=device,
            threads=threads,
            policy=policy or SitePolicy(),
            patience=wait,
            await_extension=await_extension,
            settings=settings or {},
        )
    )


def run_worker(plan: WorkerPlan) -> None:
    for path in (plan.data, plan.benchmark_data):
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist.")
    run_to_end(work(plan))
