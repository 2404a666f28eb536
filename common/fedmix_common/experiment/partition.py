"""The `[partition]` table."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from fedmix_common.experiment.section import Only, Section

if TYPE_CHECKING:
    from fedmix_common.experiment.schema import Experiment

_SPLIT = Only(
    "data.source",
    *("digits", "cifar10", "cifar100", "femnist", "shakespeare", "mnist", "fashion-mnist", "files"),
)
_NATURAL = Only("partition.kind", "natural")


class Partition(Section):
    kind: Annotated[Literal["iid", "classes", "dirichlet", "natural"], _SPLIT] = "classes"
    """How records are dealt to clients. It is `natural` when `data.group` is set."""
    clients: int = Field(20, ge=1, le=1_000_000)
    """The number of clients; in a sites run, how many sites to expect."""
    classes_per_client: Annotated[int, Only("partition.kind", "classes")] = Field(2, ge=1)
    """How many classes each client holds."""
    alpha: Annotated[float, Only("partition.kind", "dirichlet")] = Field(0.5, gt=0)
    """The Dirichlet concentration; smaller is more skewed."""
    min_records: Annotated[int, _NATURAL] = Field(1, ge=1)
    """Draw only owners with at least this many records."""
    max_records: Annotated[int | None, _NATURAL] = Field(None, ge=1)
    """Draw only owners with at most this many records."""
    records_per_client: Annotated[int | None, _SPLIT] = Field(None, ge=1)
    """Keep at most this many training records of each client."""

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if experiment.clients_per_round > self.clients:
            yield (
                f"clients_per_round ({experiment.clients_per_round}) is more than "
                f"partition.clients ({self.clients})"
            )
        if self.max_records and self.min_records > self.max_records:
            yield "partition.min_records is more than partition.max_records"
