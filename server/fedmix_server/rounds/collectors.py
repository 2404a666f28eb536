"""Check what workers send back, and keep it only if all of it is sound."""

import math
from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from fedmix_common import limits
from fedmix_common.data.records import Means
from fedmix_common.errors import DivergedError
from fedmix_common.methods.context import ServerContext, Tensors
from fedmix_common.tasks import Score, Task
from fedmix_common.tensors.codec import runs, split_groups, unpack
from fedmix_common.tensors.flat import (
    FlatTensors,
    Layout,
    MalformedError,
    Spec,
    arrange,
    layout_difference,
    size_of,
)
from fedmix_common.updates.change import magnitude
from fedmix_common.updates.masking import Masking
from fedmix_common.updates.pipeline import Aggregation, Pipeline
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.global_model import check_state_size
from fedmix_server.workers.registry import Attempt

_LARGEST_LOSS = 1e30  # leaves room to add losses up


class Collector(Protocol):
    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        """Refuse a result by its header, before its bytes are read."""

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        """Take the result, or raise and change nothing. Runs off the event loop."""


class UpdateCollector:
    def __init__(
        self, pipeline: Pipeline, model: FlatTensors, most_weight: float, keeps_state: bool
    ) -> None:
        self._aggregation = Aggregation(pipeline, model)
        self.states: dict[str, Tensors] = {}  # by client
        self._pipeline, self._most_weight = pipeline, most_weight
        asked = {"update": True, "state": keeps_state, "extras": pipeline.method_aggregates}
        self._names = {name for name in asked if asked[name]}
        self._state_bytes = 0
        self._losses: list[tuple[float, int]] = []

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        _expect_only(layouts, self._names)
        _expect(layouts.get("update", ()), self._pipeline.upload_layout(len(attempt.clients)))
        if result.records != attempt.records:
            raise MalformedError(f"it claims {result.records:,} records, not {attempt.records:,}")
        _check_loss(result.loss)
        check_state_size(self._state_bytes + size_of(layouts.get("state", ())))
        most_extras = limits.STATE_BYTES // self._pipeline.cohort  # all are held until the end
        if size_of(layouts.get("extras", ())) > most_extras:
            raise MalformedError(f"its extras are past the limit of {most_extras:,} bytes")

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        nothing, weight = FlatTensors.empty(()), int(min(attempt.records, self._most_weight))
        extras = split_groups(unpack(payloads.get("extras", nothing)))["0"]
        if wrong := [name for name, own in extras.items() if not own.isfinite().all()]:
            raise DivergedError(f"its extra {wrong[0]!r} holds NaN or infinity")
        update = payloads.get("update", nothing)
        self._aggregation.add(update, attempt.clients, attempt.records, weight, extras)
        kept = payloads.get("state", nothing)
        self._state_bytes += len(kept.buffer)
        states = split_groups(unpack(kept))
        for index, client in enumerate(attempt.clients):
            # A view would keep the whole task's payload alive.
            self.states[client] = {name: own.clone() for name, own in states[str(index)].items()}
        self._losses.append((result.loss, attempt.records))

    @property
    def loss(self) -> float:
        total = math.fsum(loss * records for loss, records in self._losses)
        return total / sum(records for _, records in self._losses)

    def result(self, server: ServerContext | None) -> FlatTensors:
        return self._aggregation.result(server)


class MaskedUpdates:
    """The same for a round of which only the mean is known."""

    def __init__(self, masking: Masking, model: FlatTensors, mean: Tensors) -> None:
        self.states: dict[str, Tensors] = {}  # sites keep their own
        self.loss = masking.loss_of(mean)
        self._masking, self._model, self._mean = masking, model, mean

    def result(self, server: ServerContext | None) -> FlatTensors:
        return self._masking.at_coordinator(self._model, self._mean)


Updates = UpdateCollector | MaskedUpdates


class MeansCollector:
    def __init__(self, shape: tuple[int, ...], classes: int, most_bytes_each: int) -> None:
        self.parts: dict[str, Means] = {}  # by client
        self._shape = shape
        self._classes = classes
        self._most_bytes_each = most_bytes_each

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        _expect_only(layouts, {"means"})
        if not (layout := layouts.get("means")):  # the clients are too small to share a mean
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

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        if not (flat := payloads.get("means")) or not flat.layout:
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


class SumCollector:
    """Adds up whole numbers, so the order in which they come does not matter."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.total: dict[str, Tensor] = {}

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        _expect_only(layouts, {"means"})
        _expect(layouts.get("means", ()), self._layout)

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        for name, part in unpack(payloads["means"]).items():
            self.total[name] = part + self.total.get(name, 0)


class ScoreCollector:
    """Takes the sums of each benchmark client's held-out records, of which it may have none."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.scores: dict[str, Score] = {}  # by client

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        _expect_only(layouts, {"scores"})
        wanted = arrange(
            spec._replace(name=f"{index}/{spec.name}")
            for index in range(len(attempt.clients))
            for spec in self._task.sums_layout
        )
        _expect(layouts.get("scores", ()), wanted)

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        sums = split_groups(unpack(payloads["scores"]))
        scores = {c: self._task.score_from(sums[str(n)]) for n, c in enumerate(attempt.clients)}
        self.scores |= {client: score for client, score in scores.items() if score.records}


class NoCollector:
    """For a task whose result stays with the worker."""

    def check(self, attempt: Attempt, result: pb.Result, layouts: Mapping[str, Layout]) -> None:
        _expect_only(layouts, set())

    def add(self, attempt: Attempt, result: pb.Result, payloads: Mapping[str, FlatTensors]) -> None:
        pass


def means_layout(count: int, shape: tuple[int, ...], classes: int) -> Layout:
    return Spec("x", "float32", (count, *shape)), Spec("y", "float32", (count, classes))


def _rows_of(attempt: Attempt, result: pb.Result, count: int) -> list[int]:
    return [count] if len(attempt.clients) == 1 else list(result.means)


def _expect(layout: Layout, expected: Layout) -> None:
    if difference := layout_difference(layout, expected):
        raise MalformedError(difference)


def _expect_only(layouts: Mapping[str, Layout], names: set[str]) -> None:
    if others := layouts.keys() - names:
        raise MalformedError(f"it has a payload {min(others)!r}, which was not asked for")


def _check_loss(loss: float) -> None:
    if not abs(loss) <= _LARGEST_LOSS:
        raise DivergedError(f"its loss is {loss}")
