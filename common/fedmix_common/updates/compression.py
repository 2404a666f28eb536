"""Smaller updates for slow links."""

import math
from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec, arrange
from fedmix_common.updates.stage import Stage

_VALUES_A_SCALE = 256


class Compression(Stage):
    """Only the changes of parameters are rounded. A buffer's could make a variance negative."""

    def __init__(self, kind: Literal["bf16", "int8"], layout: Layout, parameters: Collection[str]):
        self._kind, self._layout = kind, layout
        self._rounded = [spec for spec in layout if spec.name in parameters and spec.values]

    def layout_after(self, layout: Layout) -> Layout:
        specs = {spec.name: spec for spec in layout}
        for name, _, shape in self._rounded:
            rows = math.ceil(math.prod(shape) / _VALUES_A_SCALE)
            if self._kind == "bf16":
                specs[name] = Spec(name, "bfloat16", shape)
            else:
                specs[name] = Spec(name, "int8", (rows, _VALUES_A_SCALE))
                specs[f"{name}/scale"] = Spec(f"{name}/scale", "float32", (rows, 1))
        return arrange(specs.values())

    def at_worker(self, update: FlatTensors) -> FlatTensors:
        parts = unpack(update)
        for name, _, _ in self._rounded if self._kind == "int8" else ():
            parts[name], parts[f"{name}/scale"] = _quantised(parts[name].flatten().float())
        return pack(parts, self.layout_after(update.layout))

    def at_coordinator(self, update: FlatTensors) -> FlatTensors:
        parts = unpack(update)
        for spec in self._rounded if self._kind == "int8" else ():
            values = parts[spec.name] * parts[f"{spec.name}/scale"]
            parts[spec.name] = values.flatten()[: spec.values].view(spec.shape)
        return pack(parts, self._layout)


def _quantised(values: Tensor) -> tuple[Tensor, Tensor]:
    rows = functional.pad(values, (0, -len(values) % _VALUES_A_SCALE)).view(-1, _VALUES_A_SCALE)
    scales = (rows.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
    return (rows / scales).round().to(torch.int8), scales
