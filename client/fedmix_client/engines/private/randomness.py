"""Batches and noise from a cipher's stream, which no output lets anyone predict."""

import math

import numpy as np
import torch
from torch import Tensor

from fedmix_common.masking.masks import keystream


class KeyedRandom:
    def __init__(self, key: bytes) -> None:
        self._stream = keystream(key)

    def poisson_sample(self, records: int, rate: float) -> Tensor:
        """The positions of a batch that each record joins by itself, with chance `rate`."""
        if rate == 1:
            return torch.arange(records)
        return (self._uniform(records) < 2 * rate - 1).nonzero()[:, 0]

    def normal(self, count: int, deviation: float) -> Tensor:
        """In float64, so that rounding a noisy sum to float32 hides which values noise can take."""
        return self._uniform(count).erfinv_().mul_(math.sqrt(2) * deviation)

    def _uniform(self, count: int) -> Tensor:
        """Odd multiples of 2^-53 between -1 and 1, so symmetric, and never at either end."""
        words = np.frombuffer(self._stream.update(bytes(8 * count)), "<i8")
        return torch.from_numpy(((words >> 10) | 1) * 2.0**-53)
