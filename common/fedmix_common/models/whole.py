"""A backbone and its head as one network, and which part of it `model.tune` trains."""

import torch
from torch import Tensor, nn

from fedmix_common.data.backbone import TOKEN_SCALE
from fedmix_common.data.schema import DataSchema
from fedmix_common.models.head import Head
from fedmix_common.models.layers import batch_norms
from fedmix_common.pretrained.encoder import Encoder, encoder_of
from fedmix_common.pretrained.forms import for_head

_RANKS = (8, 4, 2, 1)
_ADAPTERS_SHARE = 0.02  # of the backbone's weights


class Features(nn.Module):
    """From standardised pixels or tokens to the head's inputs."""

    def __init__(self, schema: DataSchema, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self._places = encoder, schema.places()

    def forward(self, x: Tensor) -> Tensor:
        parts = [
            self.encoder((x[:, place] * TOKEN_SCALE).long()) if column.is_text else x[:, place]
            for column, place in self._places
        ]
        return torch.cat(parts or [self.encoder(x)], dim=1)


class WholeModel(nn.Module):
    """Its state_dict lacks what stays as it is in the backbone's files, so that never travels."""

    def __init__(self, schema: DataSchema, outputs: int, tune: str = "all") -> None:
        super().__init__()
        assert schema.backbone
        encoder = encoder_of(schema.backbone)
        if tune == "lora":
            _add_adapters(encoder.network)
        _keep_frozen_out_of_state(encoder)
        self.features, self.head = Features(schema, encoder), Head(for_head(schema), outputs)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(x))
        return outputs


def _add_adapters(network: nn.Module) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    # torch's own attention reads its projection's weight, and so would pass an adapter by.
    layers = {
        name: layer.get_parameter("weight")
        for name, layer in network.named_modules()
        if type(layer) is not nn.modules.linear.NonDynamicallyQuantizableLinear
        and isinstance(layer, nn.Linear | nn.Conv2d | Conv1D)
        and getattr(layer, "groups", 1) == 1
    }
    if linear := {name: weight for name, weight in layers.items() if weight.dim() == 2}:
        is_transformer = sum(map(torch.numel, linear.values())) * 2 > sum(
            map(torch.numel, layers.values())
        )
        layers = linear if is_transformer else layers
    a_rank = sum(len(weight) + weight[0].numel() for weight in layers.values())
    room = _ADAPTERS_SHARE * sum(map(torch.numel, network.parameters()))
    rank = next((rank for rank in _RANKS if rank * a_rank <= room), 1)
    is_transposed = any(isinstance(layer, Conv1D) for layer in network.modules())
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=is_transposed
    )
    inject_adapter_in_model(config, network)


def _keep_frozen_out_of_state(network: nn.Module) -> None:
    for layer in batch_norms(network):
        vars(layer)["track_running_stats"] = False  # or loading a state would look for its count
    for layer in network.modules():
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if not tensor.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, tensor.detach(), persistent=False)
