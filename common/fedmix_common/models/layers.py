"""Looking inside a model: named layers, their outputs and the token embedding."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment


class _Reached(Exception):
    """Ends a forward pass whose rest is not needed."""


def mean_shape(experiment: Experiment, schema: DataSchema, model: nn.Module) -> tuple[int, ...]:
    """The shape of one mean input."""
    if experiment.method.layer:
        layer = model.get_submodule(experiment.method.layer)
        return tuple(layer_output(model, layer, example_batch(schema, model)).shape[1:])
    if schema.kind == "text":
        return (*schema.input_shape, len(schema.classes))
    return schema.input_shape


def example_batch(schema: DataSchema, model: nn.Module) -> Tensor:
    dtype = torch.long if schema.kind == "text" else torch.float32
    return torch.zeros(3, *schema.input_shape, dtype=dtype, device=next(model.parameters()).device)


@contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Run a model without dropout, gradients or a change to its running statistics."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def frozen_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The parts that a factory put in eval mode, and that must stay there during training.

    A part with weights to train is not one: loaders return whole networks in eval mode.
    """
    for part in model.children():
        is_trained = [own.requires_grad for own in part.parameters()]
        is_singled_out = model.training and not list(part.children())
        if not part.training and (is_singled_out or (is_trained and not any(is_trained))):
            yield part
        else:
            yield from frozen_layers(part)


def start_training(model: nn.Module, frozen: list[nn.Module]) -> None:
    model.train()
    for layer in frozen:
        layer.eval()


def layer_output(model: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    outputs: list[Tensor] = []

    def stop(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs.append(output)
        raise _Reached

    with inspecting(model), layer.register_forward_hook(stop), suppress(_Reached):
        model(x)
    return outputs[0]


def mixable_layers(model: nn.Module, x: Tensor) -> list[str]:
    """The layers that run once in a pass and give one float tensor with a row for each record."""
    calls = _calls(model, x, nn.Module)
    return [
        name
        for name, ((_, output), *repeats) in calls.items()
        if not repeats
        and isinstance(output, Tensor)
        and output.is_floating_point()
        and output.shape[:1] == x.shape[:1]
    ]


def token_embedding(model: nn.Module, tokens: Tensor) -> nn.Embedding:
    """The layer that looks up `tokens`, as opposed to one that embeds positions."""
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    if len(embeddings) > 1:
        embeddings = [
            layer
            for name, ((inputs, _), *_) in _calls(model, tokens, nn.Embedding).items()
            if isinstance(layer := model.get_submodule(name), nn.Embedding)
            and any(torch.equal(given, tokens) for given in inputs)
        ]
    if not embeddings:
        raise InputError(
            "Text is mixed at the embedding, so the model must pass its (batch, window) tokens "
            "to an nn.Embedding."
        )
    return embeddings[0]


def is_hooked(modules: Iterable[nn.Module]) -> bool:
    return any(
        each._forward_hooks
        or each._forward_pre_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        for each in modules
    )


def multiply_adds(model: nn.Module, x: Tensor) -> int:
    """What convolutions and linear layers spend on one record's forward pass."""
    total = 0
    for name, calls in _calls(model, x, nn.Module).items():
        if isinstance(layer := model.get_submodule(name), nn.Linear | nn.modules.conv._ConvNd):
            total += sum(out.numel() for _, out in calls) * layer.weight.shape[1:].numel()
    return total // len(x)


def _calls(model: nn.Module, x: Tensor, kind: type[nn.Module]) -> dict[str, list[tuple[Any, Any]]]:
    names = {layer: name for name, layer in model.named_modules() if name}
    calls: dict[str, list[tuple[Any, Any]]] = {}

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls.setdefault(names[layer], []).append((inputs, output))

    with inspecting(model), ExitStack() as hooks:
        for layer in names:
            if isinstance(layer, kind) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(note))
        model(x)
    return calls
