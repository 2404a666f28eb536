"""What a worker's owner has decided. Code and paths come from here, never from the coordinator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import InputError

if TYPE_CHECKING:
    from fedmix_common.data.files import DataSource
    from fedmix_common.models import ModelFactory


@dataclass(frozen=True)
class WorkerPlan:
    invite: Path
    server: str | None = None  # replaces the invite's address
    data: "DataSource | None" = None  # makes the worker a site
    benchmark_data: Path | None = None
    name: str | None = None
    model: "str | ModelFactory | None" = None
    device: str = "auto"
    threads: int | None = None
    policy: SitePolicy = field(default_factory=SitePolicy)
    patience: float = 3600.0  # seconds to keep dialling while the run makes no progress
    owns_process: bool = False  # whether it may hide other GPUs from the whole process
    await_extension: bool = False  # whether to keep dialling a run that has already finished
    settings: Mapping[str, Any] = field(default_factory=dict)  # how a site's files were saved
    method: str | None = None  # FILE.py:CLASS

    def __post_init__(self) -> None:
        if self.data is not None and self.benchmark_data:
            raise InputError(
                "Give --data for a site, or --benchmark-data for a benchmark, not both."
            )
        if self.data is None:
            self.policy.refuse_without_data()
        if self.settings and self.data is None:
            raise InputError("--set says how a site's files were saved. Give them with --data.")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads must be at least 1, not {self.threads}.")
