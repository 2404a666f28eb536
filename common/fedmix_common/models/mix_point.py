"""The place in a model at which records are mixed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedmix_common.models.layers import layer_output, token_embedding
from fedmix_common.models.outputs import as_logits

Edit = Callable[[Tensor], Tensor]


class MixPoint:
    """Mixes at the input."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def logits(self, x: Tensor, edit: Edit) -> Tensor:
        """Run the model, with `edit` applied to whatever crosses the mix point."""
        return as_logits(self.model(edit(x)))

    def encode_records(self, x: Tensor) -> Tensor:
        """What these model inputs are at the mix point."""
        return x

    def encode_means(self, mean_x: Tensor) -> Tensor:
        """What these mean inputs are at the mix point."""
        return mean_x


class EmbeddingMixPoint(MixPoint):
    """Mixes text after its embedding, which both sides of the mix go on training."""

    def __init__(self, model: nn.Module, embedding: nn.Embedding) -> None:
        super().__init__(model)
        self._embedding = embedding

    def logits(self, x: Tensor, edit: Edit) -> Tensor:
        with self._embedding.register_forward_hook(lambda _layer, _inputs, out: edit(out)):
            return as_logits(self.model(x))

    def encode_records(self, x: Tensor) -> Tensor:
        return self._embedding.forward(x)

    def encode_means(self, mean_x: Tensor) -> Tensor:
        symbols = torch.arange(mean_x.shape[-1], device=mean_x.device)
        table = self.encode_records(symbols)
        return mean_x.to(table.dtype) @ table


class HiddenMixPoint(MixPoint):
    """Mixes a layer's output. No gradient crosses it, so only the layers above are trained."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        super().__init__(model)
        self._layer = layer

    def logits(self, x: Tensor, edit: Edit) -> Tensor:
        with self._layer.register_forward_hook(lambda _layer, _inputs, out: edit(out.detach())):
            return as_logits(self.model(x))

    def encode_records(self, x: Tensor) -> Tensor:
        return layer_output(self.model, self._layer, x.to(next(self.model.parameters()).device))


def mix_point_of(model: nn.Module, layer: str | None, x: Tensor) -> MixPoint:
    """`x` is any batch of the model's inputs."""
    if layer:
        return HiddenMixPoint(model, model.get_submodule(layer))
    if not x.is_floating_point():
        return EmbeddingMixPoint(model, token_embedding(model, x))
    return MixPoint(model)
