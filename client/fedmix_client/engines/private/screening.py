"""Whether DP-SGD may show a model many records at once."""

from torch import nn

from fedmix_common.models.head import Head
from fedmix_common.models.layers import is_hooked
from fedmix_common.models.table import Ramps, TableModel

# Given a batch, each of these computes a record's row from that record alone.
_ROW_BY_ROW = {
    *(nn.Sequential, nn.Identity, nn.Linear, nn.Conv2d, nn.Flatten, nn.Dropout, nn.Dropout2d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(Head, TableModel, Ramps),
}


def keeps_records_apart(model: nn.Module) -> bool:
    """Only known layers pass. No trial could show that other code never looks across a batch."""
    layers = list(model.modules())
    return not is_hooked(layers) and all(
        type(layer) in _ROW_BY_ROW
        and "forward" not in vars(layer)
        and getattr(layer, "start_dim", 1) == 1
        for layer in layers
    )
