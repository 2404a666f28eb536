"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fedmix_common import limits
from fedmix_common.errors import DivergedError
from fedmix_common.tensors.flat import Layout, MalformedError, Spec, layout_difference

Sums = dict[str, Tensor]  # float64, on the CPU

_LARGEST_SUM = 1e30  # leaves room to add sums up


@dataclass(frozen=True, eq=False, repr=False)
class Score(ABC):
    """Sums, which add across clients, and the figures that follow from them.

    A figure is None where it does not apply, or where these records do not define it.
    """

    task: "Task"
    sums: Sums

    @property
    @abstractmethod
    def records(self) -> int: ...

    @property
    def loss(self) -> float:
        return float(self.sums["loss"]) / self.records

    @property
    @abstractmethod
    def headline(self) -> str:
        """The name of the figure to judge the model by. Higher is better."""

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """The figures that apply, by name. They are attributes too."""

    def tables(self) -> dict[str, Any]:
        """What else is known, which is too large to keep for every round."""
        return {}

    @abstractmethod
    def below_chance(self) -> list[str]:
        """The figures by which it does worse than knowing nothing would."""

    @property
    @abstractmethod
    def telling_figure(self) -> str:
        """The one by which to tell whether a part of these records is below chance."""

    @abstractmethod
    def is_possible(self) -> bool:
        """Whether the sums agree with each other."""

    def best_threshold(self) -> float | None:
        """Where one of two classes is rare, the probability from which to predict it."""
        return None

    def at(self, threshold: float | None, positive: str | None = None) -> Self:
        """Predicting `positive`, or else the rarer of two classes, from that probability up."""
        return self

    def _named(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Score) or self.task != other.task:
            return False
        return all(own.equal(other.sums[name]) for name, own in self.sums.items())

    def __repr__(self) -> str:
        figures = self._named("records") | (self.figures() if self.records else {})
        return f"Score({', '.join(f'{name}={value!r}' for name, value in figures.items())})"


def pooled(scores: Iterable[Score]) -> Score:
    first, *rest = scores
    sums = {name: sum((part.sums[name] for part in rest), own) for name, own in first.sums.items()}
    return replace(first, sums=sums)


class Task(ABC):
    """`y` holds one target for each record. `vectors` are targets encoded, or averages of such."""

    outputs: int  # of the model, for each record; also the length of a vector
    counted: tuple[str, ...] = ()  # the sums of a score that are whole numbers

    @abstractmethod
    def encode(self, y: Tensor) -> Tensor:
        """The targets as vectors that can be averaged and mixed."""

    @abstractmethod
    def counts(self, y: Tensor) -> Tensor:
        """How many records each class has; one number where there are no classes."""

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
    def predict(self, outputs: Tensor) -> Tensor:
        """Each record's class, or its value in the label's own units."""

    @abstractmethod
    def score(self, outputs: Tensor, y: Tensor) -> Score: ...

    @property
    def sums_layout(self) -> Layout:
        return _layout(self._empty_score().sums)

    def score_from(self, sums: Mapping[str, Tensor]) -> Score:
        """The score of a peer's sums, if they are sound."""
        empty = self._empty_score()
        if difference := layout_difference(_layout(sums), _layout(empty.sums)):
            raise MalformedError(f"in its score, {difference}")
        if not abs(loss := float(sums["loss"])) <= _LARGEST_SUM:
            raise DivergedError(f"its loss is {loss}")
        score = replace(empty, sums=dict(sums))
        is_bounded = all(own.abs().max() <= _LARGEST_SUM for own in sums.values())
        if not (is_bounded and 0 <= score.records <= limits.SITE_RECORDS and score.is_possible()):
            raise MalformedError("its score has sums that no records could give")
        return score

    def _empty_score(self) -> Score:
        return self.score(torch.empty(0, self.outputs), torch.empty(0, dtype=torch.int64))


def _layout(sums: Mapping[str, Tensor]) -> Layout:
    return tuple(
        Spec(name, str(own.dtype).removeprefix("torch."), tuple(own.shape))
        for name, own in sorted(sums.items())
    )
