"""Values with noise as a site's part of a sum. The sum also says how much noise it has."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedmix_common.masking.addend import Addend
from fedmix_common.tensors.flat import Layout, Spec, arrange

_STEPS = 16  # in a unit. Rounding to them also drops the low bits, which could betray the noise


def noisy_layout(shape: tuple[int, ...]) -> Layout:
    return arrange([Spec("values", "int64", shape), Spec("variance", "int64", (1,))])


def noisy_addend(values: np.ndarray, noise: float, records: int) -> Addend:
    """`noise` is the standard deviation that each value has been given."""
    words = torch.from_numpy(values * _STEPS).round().long()
    return Addend({"values": words, "variance": torch.tensor([round(noise**2 * _STEPS)])}, records)


def noisy_total(total: Mapping[str, Tensor]) -> tuple[np.ndarray, float]:
    return total["values"].numpy() / _STEPS, math.sqrt(max(1, int(total["variance"])) / _STEPS)
