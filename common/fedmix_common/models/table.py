"""The network for tables: a linear model, and a small network that starts by adding nothing."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmix_common.data.schema import DataSchema

_WIDTH = 64
_REACH = 5.0  # standard deviations, past which an input counts as no larger
_FEW_COLUMNS = 16  # more are scaled down together, so that one learning rate suits any table
_RAMPS_SCALE, _CATEGORY_SCALE = 2.8, 2.0  # so that every kind of column has a like say
_BIAS_SCALE = 2.0  # a large bias learns a rare class's rate, whatever the decay


class _Scales(NamedTuple):
    """A part with a larger scale is learnt sooner, so it counts for more when training stops."""

    raw: float  # of a number beside its ramps
    linear: float
    network: float


_LINEAR = _Scales(raw=1.0, linear=0.5, network=0.0)
_ADDITIVE = _Scales(raw=0.5, linear=0.5, network=0.0)
_FEW_RECORDS = _Scales(raw=1.0, linear=0.3, network=0.3)  # stays near the linear fit
_MANY_RECORDS = _Scales(raw=0.3, linear=0.3, network=1.0)
_FEW, _MANY = 2000, 8000  # records


class Ramps(nn.Module):
    """Each input as it is, and as piecewise-linear steps between its quantiles.

    With steps (Gorishniy et al., 2022) a network finds thresholds as a tree does.
    """

    sources: Tensor
    slopes: Tensor
    offsets: Tensor
    scales: Tensor
    centres: Tensor

    def __init__(self, schema: DataSchema, quantiles: Sequence[np.ndarray], raw: float) -> None:
        super().__init__()
        inputs = math.prod(schema.input_shape)
        own = [1.0 if value is None else _CATEGORY_SCALE for _, value in schema.features]
        own, ramps = own or [1.0] * inputs, []
        for source, points in enumerate(quantiles):
            knots = np.unique(points.round(2))
            for low, high in pairwise(knots if len(knots) > 2 else ()):
                centre = ((points - low) / (high - low)).clip(0, 1).mean()
                ramps.append((source, low, high, _RAMPS_SCALE / math.sqrt(len(knots) - 1), centre))
                own[source] = raw
        ramps[:0] = [(n, -_REACH, _REACH, 2 * _REACH * own[n], 0.5) for n in range(inputs)]
        sources, lows, highs, scales, centres = torch.tensor(ramps, dtype=torch.float64).T
        scales = scales * min(1.0, math.sqrt(_FEW_COLUMNS / (len(schema.columns) or inputs)))
        self.register_buffer("sources", sources.long(), persistent=False)  # the schema has them all
        for name, values in {
            "slopes": 1 / (highs - lows),
            "offsets": lows / (highs - lows),
            "scales": scales,
            "centres": centres * scales,
        }.items():
            self.register_buffer(name, values.float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        along = x.flatten(1)[:, self.sources] * self.slopes - self.offsets
        # Two ReLUs and not a clamp, since FedMix has its fastest path through those.
        return (along.relu() - (along - 1).relu()) * self.scales - self.centres


class TableModel(nn.Module):
    def __init__(self, schema: DataSchema, outputs: int, name: str = "table") -> None:
        super().__init__()
        scale = _FEW_RECORDS if (schema.records or 0) < _FEW else _MANY_RECORDS
        self._scale = {"linear": _LINEAR, "additive": _ADDITIVE}.get(name, scale)
        quantiles = [] if name == "linear" else _quantiles(schema)
        self.ramps = Ramps(schema, quantiles, self._scale.raw)
        features = len(self.ramps.sources)
        self.linear, self.network = zeroed(nn.Linear(features, outputs)), None
        if self._scale.network:
            first, second = nn.Linear(features, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
            for layer in (first, second):
                nn.init.kaiming_uniform_(layer.weight)
            head = zeroed(nn.Linear(_WIDTH, outputs))
            self.network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head)

    def forward(self, x: Tensor) -> Tensor:
        features = self.ramps(x)
        weight, bias = self.linear.weight * self._scale.linear, self.linear.bias * _BIAS_SCALE
        outputs = functional.linear(features, weight, bias)
        if self.network is not None:
            outputs = outputs + self.network(features) * self._scale.network
        return outputs


def _quantiles(schema: DataSchema) -> list[np.ndarray]:
    """Standardised, and fewer for fewer records."""
    records = schema.records or 0
    stride = 4 if records < _FEW else 2 if records < _MANY else 1
    scales = zip(schema.quantiles, schema.mean, schema.std, strict=False)
    return [(np.array(points[::stride]) - mean) / std for points, mean, std in scales]


def zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
