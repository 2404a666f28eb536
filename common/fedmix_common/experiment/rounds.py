"""The tables that say how a round and a run close: `[aggregate]`, `[sites]` and `[stopping]`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from fedmix_common.experiment.section import Only, Section

if TYPE_CHECKING:
    from fedmix_common.experiment.schema import Experiment

_SITES = Only("data.source", "sites")


class Aggregate(Section):
    rule: Literal["mean", "median", "trimmed"] = "mean"
    """The mean weighted by records, or each weight's unweighted median or trimmed mean."""
    trim: Annotated[float, Only("aggregate.rule", "trimmed")] = Field(0.1, gt=0, lt=0.5)
    """The share of updates dropped at each end, rounded up."""
    clip: float | None = Field(None, gt=0)
    """Scale each update's parameters, and separately its buffers, down to at most this L2 norm."""
    compress: Literal["bf16", "int8"] | None = None
    """For slow links: send each update's change in half or a quarter of the bytes."""
    optimiser: Literal["sgd", "nesterov", "adam", "yogi"] = "sgd"
    """How the coordinator steps along the mean change of parameters. Buffers are only averaged."""
    lr: float = Field(1.0, gt=0)
    """That optimiser's rate. It is 0.01 for `adam` and `yogi`."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """That optimiser's momentum. It is 0.9 for `adam` and `yogi`."""
    scaffold: bool = False
    """Correct each client's drift by SCAFFOLD. Checkpoints then hold one update of each client."""
    moving_average: float = Field(0.0, ge=0, lt=1)
    """Above 0, evaluate and deliver a moving average of the rounds' means, with this decay."""

    @property
    def least_updates(self) -> int:
        return 1 if self.rule == "mean" else 3  # the median of two is their mean

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if experiment.updates_needed < self.least_updates:
            yield f"aggregate.rule = {self.rule} needs at least 3 updates in every round"
        if self.scaffold and (self.rule != "mean" or self.clip):
            yield "aggregate.scaffold passes on every update, so it would undo a rule or clipping"
        if self.scaffold and experiment.train.optimiser != "sgd":
            yield "aggregate.scaffold reads gradients from SGD's steps, so it needs that optimiser"


class Sites(Section):
    quorum: Annotated[int, _SITES] = Field(1, ge=1)
    """The fewest sites with which the run goes on. By default it waits for every site."""
    deadline: Annotated[float, _SITES] = Field(600.0, gt=0)
    """Seconds that a quorum waits for the other sites, and that a failing site may keep trying."""
    compare: Annotated[bool, _SITES] = False
    """At the end, each site also trains alone, and tells its owner which did better. It is true for
    table models."""
    same_units: Annotated[list[str] | Literal[True] | None, _SITES] = None
    """Columns that have the same units at all sites, however far they differ, or `true` for all."""

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.quorum > experiment.partition.clients:
            yield f"sites.quorum is more than partition.clients ({experiment.partition.clients})"


class Stopping(Section):
    holdout: float = Field(0.0, ge=0, le=0.5)
    """The share of each client's training records, up to 1,000 of them, whose loss picks the round
    that is delivered. It is 0.15 on your own data. With 0, the last round is delivered."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many rounds without a lower loss. On your own data that is the default,
    unless `rounds` is set."""

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.patience and not self.holdout:
            yield "stopping.patience needs records to watch: set stopping.holdout above 0"
