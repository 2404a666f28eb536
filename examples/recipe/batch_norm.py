"""A small network with BatchNorm, for `elsewhere.toml`."""

from math import prod

from torch import nn


def make(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    hidden = nn.Linear(prod(input_shape), 100), nn.BatchNorm1d(100), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, num_classes))
