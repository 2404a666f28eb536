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
_FILE = Only("partition.kind", "file")


class Partition(Section):
    kind: Annotated[Literal["iid", "classes", "dirichlet", "natural", "file"], _SPLIT] = "classes"
    """How records are dealt. `partition.file` implies `file`, and `data.group` `natural`."""
    seed: Annotated[int | None, _SPLIT] = Field(None, ge=0, lt=2**63)
    """Decides the clients' records and all holdouts. By default it is the run's `seed`."""
    file: Annotated[str | None, _FILE] = None
    """A JSON file of each client's indices in the data's own order. It sets `clients`."""
    indices: Annotated[str | None, _FILE] = None
    """The compressed copy of `file` that fedmix keeps in its place. Do not write it yourself."""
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
        if self.kind == "file" and not (self.file or self.indices):
            yield 'partition.kind = "file" needs partition.file'
        if self.max_records and self.min_records > self.max_records:
            yield "partition.min_records is more than partition.max_records"
