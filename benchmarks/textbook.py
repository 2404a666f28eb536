"""FedMix as it is usually written: the paper's formula, by double backward in plain PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def textbook_loss(
    model: nn.Module, x: Tensor, y: Tensor, mean_x: Tensor, mean_y: Tensor, lam: float
) -> Tensor:
    scaled = ((1 - lam) * x).requires_grad_()
    logits = model(scaled)
    local = (1 - lam) * functional.cross_entropy(logits, y)
    foreign = lam * functional.cross_entropy(logits, mean_y.expand_as(logits))
    (gradient,) = torch.autograd.grad(local, scaled, create_graph=True)
    return local + foreign + lam * (gradient * mean_x).sum()


def usual_order(model: nn.Module) -> nn.Module:
    """Put a built-in model's ReLUs before its pooling, as people write it. No weight moves."""
    if isinstance(model, nn.Sequential):
        for index in [i for i, layer in enumerate(model) if isinstance(layer, nn.MaxPool2d)]:
            if isinstance(model[index + 1], nn.ReLU):
                model[index], model[index + 1] = model[index + 1], model[index]
    return model
