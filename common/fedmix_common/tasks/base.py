"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Score:
    """Totals, which can be added across clients."""

    records: int
    correct: int
    loss_sum: float
    # These stay on the machine that scored: a site sends only the totals.
    records_by_class: tuple[int, ...] = field(default=(), repr=False)
    correct_by_class: tuple[int, ...] = field(default=(), repr=False)

    @property
    def accuracy(self) -> float:
        return self.correct / self.records

    @property
    def loss(self) -> float:
        return self.loss_sum / self.records


def pooled(scores: Iterable[Score]) -> Score:
    parts = list(scores)
    return Score(
        sum(part.records for part in parts),
        sum(part.correct for part in parts),
        sum(part.loss_sum for part in parts),
        tuple(map(sum, zip(*(part.records_by_class for part in parts), strict=True))),
        tuple(map(sum, zip(*(part.correct_by_class for part in parts), strict=True))),
    )


class Task(ABC):
    """`y` holds one target for each record. `vectors` are targets encoded, or averages of such."""

    outputs: int  # of the model, for each record; also the length of a vector

    @abstractmethod
    def encode(self, y: Tensor) -> Tensor:
        """The targets as vectors that can be averaged and mixed."""

    @abstractmethod
    def counts(self, y: Tensor) -> Tensor:
        """How many records each class has."""

    @abstractmethod
    def nearest(self, vectors: Tensor) -> Tensor:
        """The nearest vectors that could be averages. It returns `vectors` itself if they are."""

    @abstractmethod
    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss of each record."""

    @abstractmethod
    def mixed_loss(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        """The mean loss against vectors."""

    @abstractmethod
    def errors(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        """The derivative of each record's loss by its outputs."""

    @abstractmethod
    def score(self, outputs: Tensor, y: Tensor) -> Score: ...

    @abstractmethod
    def predict(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each record's likeliest target, and the confidence in it."""
