"""Check what workers send back, and keep it only if all of it is sound."""

import math
from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from fedmix_common import limits
from fedmix_common.data.records import Means
from fedmix_common.errors import DivergedError
from fedmix_common.evaluation import Score
from fedmix_common.experiment import Experiment
from fedmix_common.methods.scaffold import Scaffold
from fedmix_common.tensors.codec import runs, unpack
from fedmix_common.tensors.flat import (
    FlatTensors,
    Layout,
    MalformedError,
    Spec,
    layout_difference,
    size_of,
)
from fedmix_common.updates.change import changes_from, magnitude
from fedmix_common.updates.compression import compressed_layout, expand
from fedmix_common.updates.exact_sum import ExactSum, sum_layout
from fedmix_common.updates.rules import clipped, make_rule, most_weight
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.rounds.phase import Phase
from fedmix_server.workers.registry import Attempt

_LARGEST_LOSS = 1e30  # leaves room to add losses up


class Collector(Protocol):
    def check(self, attempt: Attempt, result: pb.Result, layout: Layout) -> None:
        """Refuse a result by its header, before its bytes are read."""

    def add(self, attempt: Attempt, result: pb.Result, flat: FlatTensors) -> None:
        """Take the result, or raise and change nothing. Runs off the event loop."""


class UpdateCollector:
    def __init__(
        self,
        experiment: Experiment,
        base: FlatTensors,
        parameters: Collection[str],
        phase: Phase,
        scaffold: Scaffold | None,
    ) -> None:
        self.controls: dict[str, Tensor] = {}
        self._scaffold = scaffold
        self.rule = make_rule(experiment, base)
        self._base = base
        self._parameters = parameters
        self._clip = experiment.aggregate.clip
        self._compress = experiment.aggregate.compress
        self._layout = base.layout
        if self._compress:
            self._layout = compressed_layout(base, parameters, self._compress)
        self._most_weight = most_weight(experiment, phase.records)
        self._losses: list[tuple[float, int]] = []

    def check(self, attempt: Attempt, result: pb.Result, layout: Layout) -> None:
        _expect(layout, self._layout if len(attempt.clients) == 1 else sum_layout(self._layout))
        if result.records != attempt.records:
            raise MalformedError(f"it claims {result.records:,} records, not {attempt.records:,}")
        _check_loss(result)

    def add(self, attempt: Attempt, result: pb.Result, flat: FlatTensors) -> None:
        if len(attempt.clients) > 1:
            assert isinstance(self.rule, ExactSum)
            self.rule.merge(flat, attempt.records, len(attempt.clients))
        else:
            changes = (expand if self._compress else changes_from)(self._base, flat)
            weight = int(min(attempt.records, self._most_weight))
            controls = self._scaffold.controls_after(attempt, changes) if self._scaffold else {}
            if self._clip:
                changes = clipped(changes, self._clip, self._base.layout, self._parameters)
            self.rule.add(changes, weight)
            self.controls |= controls
        self._losses.append((result.loss, attempt.records))

    @property
    def loss(self) -> float:
        total = math.fsum(loss * records for loss, records in self._losses)
        return total / sum(records for _, records in self._losses)


class MeansCollector:
    def __init__(self, shape: tuple[int, ...], classes: int, most_bytes_each: int) -> None:
        self.parts: dict[str, Means] = {}  # by client
        self._shape = shape
        self._classes = classes
        self._most_bytes_each = most_bytes_each

    def check(self, attempt: Attempt, result: pb.Result, layout: Layout) -> None:
        if not layout:  # the clients are too small to share a mean
            return
        count = layout[0].shape[0] if layout[0].shape else 0
        _expect(layout, means_layout(count, self._shape, self._classes))
        if not 0 < count <= attempt.records:
            raise MalformedError(f"it has {count:,} means of {attempt.records:,} records")
        rows = _rows_of(attempt, result, count)
        if len(rows) != len(attempt.clients) or sum(rows) != count:
            raise MalformedError("it does not say whose its means are")
        if size_of(layout) > self._most_bytes_each:
            raise MalformedError(
                f"its means are past the limit of {self._most_bytes_each:,} bytes; "
                "raise means.group_size"
            )

    def add(self, attempt: Attempt, result: pb.Result, flat: FlatTensors) -> None:
        if not flat.layout:
            return
        if not magnitude(runs(flat)[0]) <= limits.MEAN_MAGNITUDE:
            raise DivergedError(
                f"a mean holds NaN, infinity or a value past {limits.MEAN_MAGNITUDE:,.0f}"
            )
        means = Means(**unpack(flat))
        rows = _rows_of(attempt, result, len(means))
        for client, x, y in zip(
            attempt.clients, means.x.split(rows), means.y.split(rows), strict=True
        ):
            if len(y):
                self.parts[client] = Means(x, y)


class ScoreCollector:
    def __init__(self) -> None:
        self.scores: dict[str, Score] = {}

    def check(self, attempt: Attempt, result: pb.Result, layout: Layout) -> None:
        _expect(layout, ())
        if not result.correct <= result.records <= limits.SITE_RECORDS:
            raise MalformedError(f"it claims {result.correct:,} of {result.records:,} correct")
        _check_loss(result)

    def add(self, attempt: Attempt, result: pb.Result, flat: FlatTensors) -> None:
        if result.records:
            score = Score(result.records, result.correct, result.loss * result.records)
            self.scores[attempt.worker] = score


def means_layout(count: int, shape: tuple[int, ...], classes: int) -> Layout:
    return Spec("x", "float32", (count, *shape)), Spec("y", "float32", (count, classes))


def _rows_of(attempt: Attempt, result: pb.Result, count: int) -> list[int]:
    return [count] if len(attempt.clients) == 1 else list(result.means)


def _expect(layout: Layout, expected: Layout) -> None:
    if difference := layout_difference(layout, expected):
        raise MalformedError(difference)


def _check_loss(result: pb.Result) -> None:
    if not abs(result.loss) <= _LARGEST_LOSS:
        raise DivergedError(f"its loss is {result.loss}")
