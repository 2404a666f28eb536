"""Both halves of an update's way, so that its format is decided in one place.

worker: change, stages forwards        coordinator: stages backwards, rule, the method's aggregate

At sites the last stage is masking, unless a stage, the rule or the method needs single updates.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from fedmix_common.experiment import Experiment
from fedmix_common.methods.base import Method, overrides
from fedmix_common.methods.context import ServerContext, Tensors, Update
from fedmix_common.methods.custom import HookError, as_tensors
from fedmix_common.tensors.codec import runs, unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, size_of
from fedmix_common.updates.change import Start, change_layout, find_constants
from fedmix_common.updates.clip import Clip
from fedmix_common.updates.compression import Compression
from fedmix_common.updates.exact_sum import ExactSum, sum_layout
from fedmix_common.updates.masking import Masking
from fedmix_common.updates.rules import TrimmedMean
from fedmix_common.updates.stage import Stage


class Pipeline:
    def __init__(
        self, experiment: Experiment, method: Method, model: Layout, parameters: Collection[str]
    ) -> None:
        keys = experiment.aggregate
        self.method, self.cohort = method, experiment.clients_per_round
        self.trim = {"mean": None, "median": 0.5, "trimmed": keys.trim}[keys.rule]
        self.method_aggregates = overrides(method, "aggregate")
        self.stages: list[Stage] = []
        self.constants: list[Tensor | None] | None = None  # found in the first model
        self._layout = change_layout(model)
        if keys.clip:
            self.stages.append(Clip(keys.clip, parameters))
        if keys.compress:
            self.stages.append(Compression(keys.compress, self._layout, parameters))
        for stage in self.stages:
            self._layout = stage.layout_after(self._layout)
        is_masked = experiment.is_sites_run and not self.needs_single_updates
        self.masking = Masking(self._layout, parameters) if is_masked else None

    @property
    def needs_single_updates(self) -> bool:
        by_stage = any(stage.needs_single_updates for stage in self.stages)
        return by_stage or self.method_aggregates or self.trim is not None

    def upload_layout(self, clients: int) -> Layout:
        """It is empty if every tensor is local."""
        if not size_of(self._layout):
            return ()
        return self._layout if clients == 1 else sum_layout(self._layout)


class Upload:
    """A worker's half: one client's update, or the exact sum of several."""

    def __init__(
        self, pipeline: Pipeline, model: FlatTensors, clients: int, device: torch.device
    ) -> None:
        self._stages = pipeline.stages
        self._sum = ExactSum(model, pipeline.cohort, device) if clients > 1 else None
        if pipeline.constants is None:
            pipeline.constants = find_constants(model)
        self._start = Start(model, device if self._sum else None, pipeline.constants)

    def add(self, trained: Mapping[str, Tensor], records: int) -> None:
        if self._sum:
            self._sum.add(self._start.runs_to(trained), records)
            return
        self._update = self._start.change_to(trained)
        for stage in self._stages:
            self._update = stage.at_worker(self._update)

    def packed(self) -> FlatTensors:
        return self._sum.packed() if self._sum else self._update


class Aggregation:
    """The coordinator's half, for one round."""

    def __init__(self, pipeline: Pipeline, model: FlatTensors) -> None:
        self._pipeline, self._model = pipeline, model
        trim = pipeline.trim
        self._rule = ExactSum(model, pipeline.cohort) if trim is None else TrimmedMean(model, trim)
        self._updates: list[Update] = []  # only for a method that aggregates

    def add(
        self,
        upload: FlatTensors,
        clients: Sequence[str],
        records: int,
        weight: int,
        extras: Tensors,
    ) -> None:
        """Take the upload, whose values are used up, or raise and change nothing."""
        if len(clients) > 1:
            assert isinstance(self._rule, ExactSum)
            self._rule.merge(upload, weight, len(clients))
            return
        for stage in reversed(self._pipeline.stages):
            upload = stage.at_coordinator(upload)
        if self._pipeline.method_aggregates:
            self._rule.add([run.clone() for run in runs(upload)], weight)
            self._updates.append(Update(clients[0], records, _floats(unpack(upload)), extras))
        else:
            self._rule.add(runs(upload), weight)

    def result(self, server: ServerContext | None = None) -> FlatTensors:
        result = self._rule.result()
        if server and self._pipeline.method_aggregates:
            weights = {name: own.clone() for name, own in _floats(unpack(self._model)).items()}
            updates = sorted(self._updates, key=lambda update: update.client)
            if (chosen := self._pipeline.method.aggregate(weights, updates, server)) is not None:
                _overwrite(unpack(result), as_tensors(chosen, "aggregate", "its result"))
        return result


def _floats(tensors: Tensors) -> Tensors:
    """A method is spared the counters, on which most arithmetic fails."""
    return {name: own for name, own in tensors.items() if own.is_floating_point()}


def _overwrite(weights: Tensors, chosen: Tensors) -> None:
    for name, tensor in chosen.items():
        if name not in weights:
            raise HookError("aggregate", f"it returned {name!r}, which is not among the weights.")
        if tensor.shape != weights[name].shape:
            shapes = f"{tuple(tensor.shape)}, not {tuple(weights[name].shape)}"
            raise HookError("aggregate", f"it returned {name!r} with the shape {shapes}.")
        if (~tensor.isfinite() & weights[name].isfinite()).any():
            raise HookError("aggregate", f"it returned NaN or infinity in {name!r}.")
        weights[name].copy_(tensor)
