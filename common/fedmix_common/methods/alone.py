"""The lower bound on any method."""

from collections.abc import Iterable

from torch import nn

from fedmix_common.methods.mixing import Mixing


class Alone(Mixing):
    """Each client trains a model of its own, and shares nothing."""

    def local_names(self, model: nn.Module) -> Iterable[str]:
        return model.state_dict().keys()
