"""Tensors as whole numbers that wrap around, since only those can be masked and summed exactly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedmix_common.tensors.codec import layout_of, unpack
from fedmix_common.tensors.flat import FlatTensors, Layout, Spec, arrange
from fedmix_common.updates.change import BLOCK, magnitude

CHECK = Spec("check", "int64", (4,))  # zeros, which sum to zero only if all masks have cancelled
_LONG_BYTES = 32
_LONG_BIAS = 2**241  # keeps each long word positive, so that none borrows from the next


class Word(NamedTuple):
    run: str  # "narrow", "wide" or "long": 32, 64 or 256 bits
    steps: float  # in a unit
    most: float  # the largest magnitude that a member may add


LONG = Word("long", 2.0**120, 2.0**120)
# For a mean, whose shares sum to one, so that it is no larger than its largest part.
NARROW = Word("narrow", 2.0**26, 31.0)
WIDE = Word("wide", 2.0**26, 2.0**36)


class Words:
    """Where each of a sum's tensors lies in an upload, and in which kind of word."""

    def __init__(self, words: Mapping[Spec, Word], *, is_mean: bool = False) -> None:
        self.is_mean = is_mean  # weighted by records
        self._words = dict(sorted(words.items()))
        counts = dict.fromkeys(["narrow", "wide", "long"], 0)
        for spec, word in words.items():
            counts[word.run] += spec.values
        narrow = Spec("narrow", "int32", (counts["narrow"],))
        wide = Spec("wide", "int64", (counts["wide"],))
        long = Spec("long", "int64", (counts["long"], _LONG_BYTES // 8))
        self.layout = arrange([CHECK, narrow, wide, long])

    @classmethod
    def for_addends(cls, layout: Layout, members: int) -> "Words":
        """`float32` is for values near one, and `float64` for those of any size."""
        words = {
            "int64": Word("wide", 1, 2**62 / members),
            "float32": Word("wide", 2**24, 2**38 / members),
            "float64": LONG,
        }
        return cls({spec: words[spec.dtype] for spec in layout})

    def widened(self) -> "Words":
        words = {spec: WIDE if word == NARROW else word for spec, word in self._words.items()}
        return Words(words, is_mean=self.is_mean)

    def describe(self) -> list[object]:
        return [self.is_mean, *self._words.items()]

    def misfit(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Name a tensor with NaN, infinity or a value that would wrap around."""
        assert layout_of(tensors) == arrange(self._words)
        for spec, word in self._words.items():
            if spec.values and not magnitude(tensors[spec.name]) <= word.most:
                return f"{spec.name!r} holds NaN, infinity or a value past {word.most:.3g}"
        return None

    def encode(self, tensors: Mapping[str, Tensor], share: float = 1.0) -> FlatTensors:
        """Of tensors that fit. Nothing is ever clipped."""
        flat = FlatTensors.empty(self.layout)
        unpack(flat)[CHECK.name].zero_()
        for spec, word, place in self._places(flat):
            values, scale = tensors[spec.name].flatten(), share * word.steps
            if word.run == "long":
                numbers = (round(value * scale) + _LONG_BIAS for value in values.tolist())
                content = b"".join(number.to_bytes(_LONG_BYTES, "little") for number in numbers)
                place.numpy()[:] = np.frombuffer(content, np.int64).reshape(place.shape)
            elif scale != 1:
                values = values if values.is_floating_point() else values.double()
                for block, target in zip(values.split(BLOCK), place.split(BLOCK), strict=True):
                    target.copy_((block * scale).round_())
            else:
                place.copy_(values)
        return flat

    def decode(self, total: FlatTensors, members: int) -> dict[str, Tensor]:
        tensors = {}
        for spec, word, place in self._places(total):
            dtype = getattr(torch, spec.dtype)
            if word.run == "long":
                numbers = (int.from_bytes(row, "little") for row in place.numpy())
                values = [(number - members * _LONG_BIAS) / word.steps for number in numbers]
                tensor = torch.tensor(values, dtype=dtype)
            elif dtype.is_floating_point:
                tensor = place.to(dtype).div_(word.steps)
            else:
                steps = int(word.steps)
                tensor = (place + steps // 2) // steps
            tensors[spec.name] = tensor.view(spec.shape)
        return tensors

    def _places(self, flat: FlatTensors) -> Iterator[tuple[Spec, Word, Tensor]]:
        rest = unpack(flat)
        for spec, word in self._words.items():
            run = rest[word.run]
            rest[word.run] = run[spec.values :]
            yield spec, word, run[: spec.values]
