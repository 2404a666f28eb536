"""The summary over seeds, for a sweep's table and for the page that compares runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import multimode
from typing import Generic, Protocol, TypeVar

from fedmix.wording import mean_and_spread, scale_of
from fedmix_common.figures import SHARES, Metric


class _Run(Protocol):
    @property
    def state(self) -> str: ...


Run = TypeVar("Run", bound=_Run)


@dataclass(frozen=True)
class Seeds(Generic[Run]):
    """Runs that differ only in their seed. Every figure rests on the finished ones alone."""

    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state == "finished"]

    @property
    def count(self) -> str:
        finished, runs = len(self.finished), len(self.runs)
        return str(runs) if finished == runs else f"{finished} of {runs}"

    def values(self, measure: Callable[[Run], float | None]) -> list[float]:
        return [value for value in map(measure, self.finished) if value is not None]

    def figure(self, metric: Metric, measure: Callable[[Run], float | None]) -> str:
        values = [scale_of(metric) * value for value in self.values(measure)]
        return mean_and_spread(values, 1 if metric in SHARES else 3)


def commonest(headlines: Iterable[Metric]) -> Metric:
    """The metric by which to compare runs."""
    return next(iter(multimode(headlines)), "accuracy")
