"""The built-in models. Pooling comes before ReLU: the result is the same for less work."""

import math
from collections import OrderedDict
from itertools import pairwise

from torch import Tensor, nn

from fedmix_common.errors import InputError

Shape = tuple[int, ...]


def mlp(input_shape: Shape, num_classes: int) -> nn.Module:
    return _Stack(input_shape).dense(200, 200).head(num_classes)


def cnn(input_shape: Shape, num_classes: int) -> nn.Module:
    stack = _Stack(input_shape).conv(32, 3, padding=1).conv(64, 3, padding=1)
    return stack.dense(128).head(num_classes)


def cnn_small(input_shape: Shape, num_classes: int) -> nn.Module:
    """For a privacy budget, under which every weight adds noise and batches are large."""
    stack = _Stack(input_shape).conv(16, 5, padding=2, stride=2).conv(32, 3, padding=2)
    return stack.dense().head(num_classes)


def lenet5(input_shape: Shape, num_classes: int) -> nn.Module:
    return _Stack(input_shape).conv(6, 5, padding=2).conv(16, 5).dense(120, 84).head(num_classes)


def lenet_small(input_shape: Shape, num_classes: int) -> nn.Module:
    return _Stack(input_shape).conv(16, 5).conv(16, 5).dense(120, 84).head(num_classes)


def vgg(input_shape: Shape, num_classes: int) -> nn.Module:
    stack = _Stack(input_shape)
    stack.conv(32, 3, padding=1, pool=False).conv(64, 3, padding=1)
    stack.conv(128, 3, padding=1, pool=False).conv(128, 3, padding=1).dropout()
    stack.conv(256, 3, padding=1, pool=False).conv(256, 3, padding=1).dropout()
    return stack.dense(512, 512).dropout().head(num_classes)


def lstm(input_shape: Shape, num_classes: int) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            embedding=nn.Embedding(num_classes, 8),
            lstm1=_Recurrent(8, 256),
            lstm2=_Recurrent(256, 256),
            last=_LastPosition(),
            head=nn.Linear(256, num_classes),
        )
    )


BUILT_IN = {
    "mlp": mlp,
    "cnn": cnn,
    "cnn-small": cnn_small,
    "lenet5": lenet5,
    "lenet-small": lenet_small,
    "vgg": vgg,
    "lstm": lstm,
}


class _Stack:
    """Appends layers that fit the shape so far. Each is named after the weights it follows."""

    def __init__(self, input_shape: Shape) -> None:
        self._shape = input_shape
        self._layers: OrderedDict[str, nn.Module] = OrderedDict()
        self._depth = 0

    def conv(
        self, width: int, kernel: int, padding: int = 0, pool: bool = True, stride: int = 1
    ) -> "_Stack":
        if len(self._shape) != 3:
            raise InputError(
                f"This model takes images of (channels, height, width), but the inputs have shape "
                f"{self._shape}. Set model.name to mlp for tables or lstm for text."
            )
        channels, *sides = self._shape
        if min(sides) + 2 * padding <= kernel:  # a small image would shrink to nothing
            padding = kernel // 2
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        self._depth += 1
        self._add("conv", nn.Conv2d(channels, width, kernel, stride, padding))
        if pool and min(sides) > 1:
            self._add("pool", nn.MaxPool2d(2))
            sides = [side // 2 for side in sides]
        self._add("relu", nn.ReLU())
        self._shape = (width, *sides)
        return self

    def dense(self, *widths: int) -> "_Stack":
        self._layers["flatten"] = nn.Flatten()
        for inputs, outputs in pairwise((math.prod(self._shape), *widths)):
            self._depth += 1
            self._add("fc", nn.Linear(inputs, outputs))
            self._add("relu", nn.ReLU())
        self._shape = widths[-1:] or (math.prod(self._shape),)
        return self

    def dropout(self) -> "_Stack":
        self._add("dropout", nn.Dropout(0.1))
        return self

    def head(self, num_classes: int) -> nn.Module:
        self._layers["head"] = nn.Linear(self._shape[0], num_classes)
        return nn.Sequential(self._layers)

    def _add(self, kind: str, layer: nn.Module) -> None:
        self._layers[f"{kind}{self._depth}"] = layer


class _Recurrent(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.cell = nn.LSTM(inputs, outputs, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        states: Tensor = self.cell(x)[0]
        return states


class _LastPosition(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, -1]
