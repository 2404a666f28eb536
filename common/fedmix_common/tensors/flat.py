"""Named tensors laid end to end in one buffer. This is what travels, and it needs no torch."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmix_common import limits
from fedmix_common.errors import FedmixError

ITEM_BYTES = {
    "float64": 8,
    "int64": 8,
    "float32": 4,
    "int32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}


class MalformedError(FedmixError):
    """What a peer sent cannot be used."""


class Spec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.values * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Layout = tuple[Spec, ...]


@dataclass(frozen=True, eq=False)
class FlatTensors:
    layout: Layout
    buffer: NDArray[np.uint8]

    @classmethod
    def empty(cls, layout: Layout) -> "FlatTensors":
        return cls(layout, np.empty(size_of(layout), np.uint8))

    def digest(self) -> str:
        hashed = hashlib.sha256(repr([tuple(spec) for spec in self.layout]).encode())
        hashed.update(self.buffer.data)
        return hashed.hexdigest()


@lru_cache(maxsize=8)
def size_of(layout: Layout) -> int:
    return sum(spec.nbytes for spec in layout)


def values_in(specs: Iterable[Spec]) -> int:
    return sum(spec.values for spec in specs)


def specs_by_run(layout: Layout) -> list[list[Spec]]:
    """The tensors of each dtype, without the empty ones."""
    filled = (spec for spec in layout if spec.values)
    return [list(run) for _, run in groupby(filled, key=lambda spec: spec.dtype)]


def arrange(specs: Iterable[Spec]) -> Layout:
    """Order by dtype, widest first, so that tensors are aligned and each dtype is one run."""
    rank = {dtype: index for index, dtype in enumerate(ITEM_BYTES)}
    return tuple(sorted(specs, key=lambda spec: (rank[spec.dtype], spec.name)))


def check_layout(layout: Layout, most_bytes: int) -> None:
    """Refuse a peer's layout before any memory is set aside for it."""
    for spec in layout:
        if spec.dtype not in ITEM_BYTES:
            raise MalformedError(f"{spec.name!r} has the unknown dtype {spec.dtype!r}")
        too_deep = len(spec.shape) > limits.TENSOR_DIMENSIONS
        if too_deep or math.prod(size or 1 for size in spec.shape) > limits.MODEL_BYTES:
            raise MalformedError(f"{spec.name!r} has an impossible shape")
    if len({spec.name for spec in layout}) < len(layout):
        raise MalformedError("a tensor is listed twice")
    widths = [ITEM_BYTES[spec.dtype] for spec in layout]
    if widths != sorted(widths, reverse=True):
        raise MalformedError("the tensors are not ordered widest dtype first")
    if size_of(layout) > most_bytes:
        raise MalformedError(f"{size_of(layout):,} bytes is past the limit of {most_bytes:,}")


def layout_difference(found: Layout, expected: Layout) -> str | None:
    """Name the first way in which two layouts differ."""
    if found == expected:
        return None
    unmatched = {spec.name: spec for spec in found}
    for spec in expected:
        if (other := unmatched.pop(spec.name, None)) is None:
            return f"{spec.name!r} is missing"
        if other != spec:
            return f"{spec.name!r} is {other}, not {spec}"
    return f"{min(unmatched)!r} is unknown" if unmatched else "the tensors are in another order"
