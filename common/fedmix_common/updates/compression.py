"""Smaller updates for slow links.

Only the changes of parameters are rounded. Rounding a buffer's could make a variance negative.
"""

import math
from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec, arrange, specs_by_run
from fedmix_common.updates.change import Change, magnitude

Compression = Literal["bf16", "int8"]
_VALUES_A_SCALE = 256


def compressed_layout(base: FlatTensors, parameters: Collection[str], kind: Compression) -> Layout:
    specs = []
    for spec in (spec for run in specs_by_run(base.layout) for spec in run):
        name, rows = f"change/{spec.name}", math.ceil(spec.values / _VALUES_A_SCALE)
        if spec.name not in parameters:
            specs.append(
                Spec(name, "float32" if "float" in spec.dtype else "int64", (spec.values,))
            )
        elif kind == "bf16":
            specs.append(Spec(name, "bfloat16", (spec.values,)))
        else:
            specs.append(Spec(name, "int8", (rows, _VALUES_A_SCALE)))
            specs.append(Spec(f"scale/{spec.name}", "float32", (rows, 1)))
    return arrange(specs)


def compress(
    base: FlatTensors, changes: Sequence[Change], parameters: Collection[str], kind: Compression
) -> FlatTensors:
    parts = {}
    for run, change in zip(specs_by_run(base.layout), changes, strict=True):
        flat = change.values.float() if change.values.is_floating_point() else change.values
        for spec, values in zip(run, flat.split([spec.values for spec in run]), strict=True):
            if spec.name in parameters and kind == "bf16":
                values = values.bfloat16()
            elif spec.name in parameters:
                values, parts[f"scale/{spec.name}"] = _quantised(values)
            parts[f"change/{spec.name}"] = values
    return pack(parts)


def expand(base: FlatTensors, update: FlatTensors) -> list[Change]:
    parts, changes = unpack(update), []

    def restored(spec: Spec) -> Tensor:
        values = parts[f"change/{spec.name}"]
        if (scales := parts.get(f"scale/{spec.name}")) is not None:
            return (values * scales).flatten()[: spec.values]
        return values.float() if values.is_floating_point() else values

    for run in specs_by_run(base.layout):
        values = torch.cat([restored(spec) for spec in run])
        if not math.isfinite(largest := magnitude(values)):
            raise DivergedError("it holds NaN or infinity")
        changes.append(Change(values, largest))
    return changes


def _quantised(values: Tensor) -> tuple[Tensor, Tensor]:
    rows = functional.pad(values, (0, -len(values) % _VALUES_A_SCALE)).view(-1, _VALUES_A_SCALE)
    scales = (rows.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
    return (rows / scales).round().to(torch.int8), scales
