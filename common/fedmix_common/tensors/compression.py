"""Smaller updates for slow links. Only the change is rounded, so errors stay small."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch.nn import functional

from fedmix_common.errors import DivergedError
from fedmix_common.tensors.bundle import Bundle, Layout, Spec, arrange
from fedmix_common.tensors.changes import Change, magnitude
from fedmix_common.tensors.codec import pack, runs, unpack

Compression = Literal["bf16", "int8"]
_VALUES_A_SCALE = 256


def compressed_layout(base: Bundle, kind: Compression) -> Layout:
    specs = []
    for index, run in enumerate(runs(base)):
        blocks = math.ceil(len(run) / _VALUES_A_SCALE)
        if not run.is_floating_point():
            specs.append(Spec(f"change.{index}", "int64", (len(run),)))
        elif kind == "bf16":
            specs.append(Spec(f"change.{index}", "bfloat16", (len(run),)))
        else:
            specs.append(Spec(f"change.{index}", "int8", (blocks, _VALUES_A_SCALE)))
            specs.append(Spec(f"scale.{index}", "float32", (blocks, 1)))
    return arrange(specs)


def expand(base: Bundle, update: Bundle) -> list[Change]:
    parts, changes = unpack(update), []
    for index, run in enumerate(runs(base)):
        values = parts[f"change.{index}"]
        if run.is_floating_point():
            values = values.float()
            if (scales := parts.get(f"scale.{index}")) is not None:
                values = values.mul_(scales).flatten()[: len(run)]
        if not math.isfinite(largest := magnitude(values)):
            raise DivergedError("it holds NaN or infinity")
        changes.append(Change(values, largest))
    return changes


def compress(changes: Sequence[Change], kind: Compression) -> Bundle:
    parts = {}
    for index, values in enumerate(change.values for change in changes):
        if values.is_floating_point() and kind == "bf16":
            values = values.bfloat16()
        elif values.is_floating_point():
            padded = functional.pad(values.float(), (0, -len(values) % _VALUES_A_SCALE))
            blocks = padded.view(-1, _VALUES_A_SCALE)
            scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
            parts[f"scale.{index}"], values = scales, (blocks / scales).round().to(torch.int8)
        parts[f"change.{index}"] = values
    return pack(parts)
