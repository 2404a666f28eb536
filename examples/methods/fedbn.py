"""FedBN (Li et al., 2021): each client keeps its own BatchNorm layers.

fedmix run --set method.name=examples/methods/fedbn.py:FedBN --set partition.kind=iid \\
  --set model.name=examples/recipe/batch_norm.py:make --set personal.epochs=0 --out runs/fedbn
"""

from torch import nn

import fedmix


class FedBN(fedmix.Method):
    def local_names(self, model):
        return [
            f"{prefix}.{name}"
            for prefix, layer in model.named_modules()
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
            for name in layer.state_dict()
        ]
