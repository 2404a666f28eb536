"""SGD and AdamW, with the proximal term. `torch.optim` is slow to import and costs more a step."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fedmix_common.experiment.learning import Train

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # torch's


class Optimiser(ABC):
    """It leaves alone any parameter without a gradient.

    Its rate and state are tensors that never move, so a recorded step serves every round.
    """

    def __init__(self, model: nn.Module, train: Train, mu: float) -> None:
        self._model, self._train, self._mu = model, train, mu
        self.weights: list[Tensor] = [own for own in model.parameters() if own.requires_grad]
        self.state: list[Tensor] = []  # what a step changes besides the model
        self._minus_rate = torch.zeros((), device=self.weights[0].device)
        self._anchors = {own: torch.zeros_like(own) for own in self.weights if mu}

    @torch.no_grad()
    def start(self, lr: float) -> None:
        """Begin a client's training, from the weights as they are."""
        self._minus_rate.fill_(-lr)
        for weight, anchor in self._anchors.items():
            anchor.copy_(weight)
        for tensor in self.state:
            tensor.zero_()
        self.zero_grad()

    def zero_grad(self) -> None:
        self._model.zero_grad()

    def step(self) -> Tensor | None:
        """Use up the gradients. Returns the proximal term, if there is one."""
        weights, gradients, term = [], [], None
        for weight in self.weights:
            if (gradient := weight.grad) is not None:
                weights.append(weight)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                weight.grad = None
        if not weights:
            return None
        with torch.no_grad():
            if self._mu:
                drifts = torch._foreach_sub(weights, [self._anchors[own] for own in weights])
                torch._foreach_add_(gradients, drifts, alpha=self._mu)
                term = self._mu / 2 * torch.stack(torch._foreach_norm(drifts)).square().sum()
            directions = self._directions(weights, gradients)
            if self._minus_rate.is_cpu:
                torch._foreach_addcmul_(weights, directions, [self._minus_rate] * len(weights))
            else:  # two kernels in all, where that would launch one a tensor
                torch._foreach_add_(weights, torch._foreach_mul(directions, self._minus_rate))
        return term

    @abstractmethod
    def _directions(self, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        """What the rate multiplies. The gradients may be overwritten."""

    def _new_state(self) -> dict[Tensor, Tensor]:
        made = {own: torch.zeros_like(own) for own in self.weights}
        self.state += made.values()
        return made


class Sgd(Optimiser):
    def __init__(self, model: nn.Module, train: Train, mu: float) -> None:
        super().__init__(model, train, mu)
        self._velocities = self._new_state() if train.momentum else {}

    def _directions(self, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        if self._train.weight_decay:
            torch._foreach_add_(gradients, weights, alpha=self._train.weight_decay)
        if not self._train.momentum:
            return gradients
        velocities = [self._velocities[own] for own in weights]
        torch._foreach_mul_(velocities, self._train.momentum)
        torch._foreach_add_(velocities, gradients)
        return velocities


class AdamW(Optimiser):
    """Loshchilov and Hutter, 2019. One count of steps serves all parameters."""

    def __init__(self, model: nn.Module, train: Train, mu: float) -> None:
        super().__init__(model, train, mu)
        self._means, self._squares = self._new_state(), self._new_state()
        self._steps = torch.zeros_like(self._minus_rate)
        self.state.append(self._steps)

    def _directions(self, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        means, squares = ([table[own] for own in weights] for table in (self._means, self._squares))
        self._steps += 1
        first, second = (-(self._steps * math.log(beta)).expm1() for beta in _BETAS)  # 1 - beta^t
        torch._foreach_lerp_(means, gradients, 1 - _BETAS[0])
        torch._foreach_mul_(squares, _BETAS[1])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _BETAS[1])
        scales = torch._foreach_sqrt(squares)
        torch._foreach_div_(scales, second.sqrt())
        torch._foreach_add_(scales, _EPSILON)
        torch._foreach_mul_(scales, first)
        directions = list(torch._foreach_div(means, scales))
        if self._train.weight_decay:
            torch._foreach_add_(directions, weights, alpha=self._train.weight_decay)
        return directions


def make_optimiser(model: nn.Module, train: Train, mu: float) -> Optimiser:
    return AdamW(model, train, mu) if train.optimiser == "adamw" else Sgd(model, train, mu)
