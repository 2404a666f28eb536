"""What a method's hooks are given."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from fedmix_common.data.records import Means, Subset
from fedmix_common.tasks import Task

Tensors = dict[str, Tensor]
Loss = Callable[[nn.Module, Tensor, Any, Any], Tensor]


class Batches(Protocol):
    """All of a client's `(x, y)` for one round, over every epoch."""

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]: ...

    def __len__(self) -> int: ...


class LocalOptimiser(Protocol):
    def zero_grad(self) -> None: ...

    def step(self) -> object: ...


@dataclass
class StepContext:
    """The part of a client that a replayed loss may read."""

    task: Task
    class_counts: Tensor
    cache: dict[Any, Any] = field(default_factory=dict)  # lasts for one client's round


@dataclass(kw_only=True)
class ClientContext(StepContext):
    name: str
    round: int
    lr: float
    records: int
    pool: Means | None
    state: Tensors  # kept from round to round
    message: Tensors
    optimiser: LocalOptimiser
    step: Callable[[Loss, Tensor, Any], Tensor]  # descends on a loss of one batch, and returns it
    random: Callable[[str], np.random.Generator]  # by purpose, from the seed, round and name
    # For methods that mix records, which in a benchmark may be other clients'.
    subsets: Mapping[str, Subset]
    read: Callable[[Subset, Tensor, np.random.Generator], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Update:
    client: str
    records: int
    delta: Tensors  # the trained weights less the round's
    extras: Tensors


@dataclass(frozen=True)
class ServerContext:
    round: int
    lr: float  # the clients', in this round
    records: Mapping[str, int]  # of every client, in the cohort or not
    parameters: Mapping[str, Tensor]  # those of the round's weights that gradients move
    state: Tensors  # kept from round to round
