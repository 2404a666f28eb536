"""A client's class centres, and how it adds them to the sum of all clients'."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedmix_client.means.restating import restated
from fedmix_common.data.class_sums import UNIT, SumsFormat
from fedmix_common.data.names import positions
from fedmix_common.data.schema import DataSchema

_MOST_DEVIATIONS = 1e4  # keeps sums within 64 bits, whatever the run's scales


@dataclass(frozen=True)
class Centres:
    """In stored units, with a row for each class that has one. NaN stands for a withheld value."""

    classes: Tensor
    counts: Tensor  # multiples of the floor
    x: Tensor
    y: Tensor  # the mean label of a regression
    noise: Tensor  # the standard deviation of what was added to each standardised sum
    signed: Tensor  # sums of a class's records, half of them negated
    signed_of: Tensor  # the centre that each belongs to

    def __len__(self) -> int:
        return len(self.classes)

    def add_to(
        self,
        total: dict[str, Tensor],
        form: SumsFormat,
        layout: DataSchema,
        schema: DataSchema,
        rng: np.random.Generator,
    ) -> None:
        """`layout` names the client's own classes and inputs, and `schema` the run's."""
        if not len(self):
            return
        own = self._restated(layout, schema.model_copy(update={"input_shape": form.shape}))
        for index, place in enumerate(own.classes.tolist()):
            count = int(own.counts[index])
            total["counts"][place] += count
            total["holders"][place] += 1
            total["inputs"][place] += _fixed(own.x[index]) * count
            total["labels"][place] += _fixed(own.y[index]) * count
            total["noise"][place] += int(min(float(own.noise[index]) ** 2, 1e10) * UNIT)
            if not len(rows := own.signed[own.signed_of == index][: form.rows]):
                continue
            joined = torch.from_numpy(rng.permutation(form.rows)[: len(rows)])
            total["signed"][place, joined] += _fixed(rows / count) * count
            total["signed counts"][place, joined] += count

    def _restated(self, layout: DataSchema, schema: DataSchema) -> "Centres":
        x = restated(self.x, layout, schema)
        if schema.target:
            return replace(self, x=x, y=(self.y - schema.target[0]) / schema.target[1])
        places = torch.from_numpy(positions(layout.classes, schema.classes))
        signed = self.signed
        if len(signed):  # the signs have cancelled the mean
            signed = restated(signed, layout, schema.model_copy(update={"mean": (0.0,)}))
        return replace(self, classes=places[self.classes], x=x, signed=signed)


def _fixed(values: Tensor) -> Tensor:
    return (values.double().clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) * UNIT).round().long()
