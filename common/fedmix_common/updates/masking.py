"""The last stage of a site's update: only the mean of all changes and losses is opened."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from fedmix_common.errors import DivergedError
from fedmix_common.masking.addend import Addend
from fedmix_common.masking.words import LONG, NARROW, WIDE, Words
from fedmix_common.tensors.codec import unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec
from fedmix_common.updates.change import converted

_LOSS = Spec(".loss", "float64", (1,))  # no key of a state_dict begins with a dot


class Masking:
    def __init__(self, change: Layout, parameters: Collection[str]) -> None:
        words = {spec: NARROW if spec.name in parameters else WIDE for spec in change}
        self.words = Words(words | {_LOSS: LONG}, is_mean=True)
        self._layout = change

    def at_worker(self, change: FlatTensors, loss: float, records: int) -> Addend:
        tensors = unpack(change) | {_LOSS.name: torch.tensor([loss], dtype=torch.float64)}
        return Addend(tensors, records, words=self.words)

    def at_coordinator(self, model: FlatTensors, mean: Mapping[str, Tensor]) -> FlatTensors:
        start = converted(model, self._layout)
        result = FlatTensors.empty(self._layout)
        for (name, old), new in zip(unpack(start).items(), unpack(result).values(), strict=True):
            torch.add(old, mean[name], out=new)
        return converted(result, model.layout)

    def loss_of(self, mean: Mapping[str, Tensor]) -> float:
        """No honest sites could give one past the word's range, so it shows a spoilt sum."""
        if abs(loss := float(mean[_LOSS.name])) > LONG.most:
            raise DivergedError("The sum of the sites' updates is unsound: a site sent nonsense.")
        return loss
