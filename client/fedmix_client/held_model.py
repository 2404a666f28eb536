"""The coordinator's model as a worker holds it: what is averaged, what is local, and the base."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedmix_client.engines.engine import Engine
from fedmix_common.errors import InputError
from fedmix_common.methods.base import Method
from fedmix_common.methods.context import Tensors
from fedmix_common.models.trainable import local_names
from fedmix_common.tensors.codec import layout_of, parameter_names, unpack
from fedmix_common.tensors.flat import FlatTensors, MalformedError, arrange, layout_difference
from fedmix_common.updates.pipeline import Pipeline


class HeldModel:
    pipeline: Pipeline

    def __init__(self) -> None:
        self.digest = ""  # of the base, which outlasts a connection
        self._base = FlatTensors.empty(())

    def attach(self, engine: Engine, method: Method) -> None:
        self._engine, self._method = engine, method
        self._local = local_names(engine.replica.model, method)
        self._model: FlatTensors | None = None

    def load(self, model: FlatTensors, base: FlatTensors | None, digest: str) -> None:
        if digest != self.digest:
            base = base or FlatTensors.empty(())
            if digest and base.digest() != digest:
                raise MalformedError("the model's base does not have the hash that it should")
            self._base, self.digest, self._model = base, digest, None
        if self._model is None or self._model.layout != model.layout:
            self._begin(model)
        if model is not self._model:
            self._engine.load(unpack(model))
            self._model = model

    def local_part(self, weights: Mapping[str, Tensor]) -> Tensors:
        return {name: weights[name].to("cpu", copy=True).contiguous() for name in self._local}

    def check_frozen(self, weights: Mapping[str, Tensor]) -> None:
        for name in self._frozen:
            if not torch.equal(weights[name], self._engine.weights[name]):
                raise InputError(
                    f"Training changed {name}, which was taken to be frozen and so is not sent. "
                    "Let it require gradients, or change it in every training pass."
                )

    def _begin(self, model: FlatTensors) -> None:
        replica, base = self._engine.replica, unpack(self._base)
        whole = arrange([*model.layout, *self._base.layout])
        if difference := layout_difference(layout_of(replica.model.state_dict()), whole):
            raise InputError(f"This worker's model is not the coordinator's: {difference}.")
        if shared := self._local - base.keys():
            raise MalformedError(f"the coordinator would average {min(shared)}, which is local")
        self._engine.load(base)
        self._frozen = (base.keys() - self._local) & self._engine.weights.keys()
        parameters = parameter_names(replica.model) - base.keys()
        self.pipeline = Pipeline(replica.experiment, self._method, model.layout, parameters)
