"""What is trained on a frozen backbone's features."""

import math

import torch
from torch import Tensor, nn

from fedmix_common.data.schema import DataSchema
from fedmix_common.models.table import TableModel, zeroed
from fedmix_common.pretrained.forms import without_text

# The length of a record's features as the linear layer sees them. A squared error would diverge
# at the length that suits classes.
_LENGTH_FOR_CLASSES, _LENGTH_FOR_VALUES = 15.0, 3.0


class Head(nn.Module):
    """A linear layer on the features, plus the table model on any other columns."""

    of_backbone: Tensor
    of_table: Tensor

    def __init__(self, schema: DataSchema, outputs: int) -> None:
        super().__init__()
        is_feature = torch.full(schema.input_shape, not schema.columns)
        for column, place in schema.places():
            is_feature[place] = column.is_text
        self.register_buffer("of_backbone", is_feature.nonzero()[:, 0], persistent=False)
        self.register_buffer("of_table", (~is_feature).nonzero()[:, 0], persistent=False)
        length = _LENGTH_FOR_VALUES if schema.target else _LENGTH_FOR_CLASSES
        self.scale = length / math.sqrt(len(self.of_backbone))
        self.linear, self.table = zeroed(nn.Linear(len(self.of_backbone), outputs)), None
        if len(self.of_table):
            self.table = TableModel(without_text(schema), outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.table is None:
            outputs: Tensor = self.linear(x * self.scale)
        else:
            outputs = self.linear(x[:, self.of_backbone] * self.scale)
            outputs = outputs + self.table(x[:, self.of_table])
        return outputs
