"""SGD with the proximal term. `torch.optim` is slow to import and costs more in each step."""

import torch
from torch import Tensor, nn

from fedmix_common.experiment.learning import Train


class Sgd:
    """It leaves alone any parameter without a gradient.

    Its rate and state are tensors that never move, so a recorded step serves every round.
    """

    def __init__(self, model: nn.Module, train: Train, mu: float) -> None:
        self._model, self._train, self._mu = model, train, mu
        self._weights: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._minus_rate = torch.zeros((), device=self._weights[0].device)
        self._anchors = {p: torch.zeros_like(p) for p in self._weights if mu}
        self._velocities = {p: torch.zeros_like(p) for p in self._weights if train.momentum}
        self.state = list(self._velocities.values())  # what a step changes besides the model

    @torch.no_grad()
    def start(self, round_number: int) -> None:
        """Begin a client's training, from the weights as they are."""
        self._minus_rate.fill_(-self._train.rate_in(round_number))
        for weight, anchor in self._anchors.items():
            anchor.copy_(weight)
        for velocity in self.state:
            velocity.zero_()
        self._model.zero_grad()

    def step(self, loss: Tensor) -> Tensor:
        """Descend on `loss` plus the proximal term, and return their sum."""
        if loss.requires_grad:
            loss.backward()
        weights, gradients = [], []
        for weight in self._weights:
            if (gradient := weight.grad) is not None:
                weights.append(weight)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                weight.grad = None
        with torch.no_grad():
            return self._update(weights, gradients, loss.detach()) if weights else loss.detach()

    def _update(self, weights: list[Tensor], gradients: list[Tensor], loss: Tensor) -> Tensor:
        if self._mu:
            drifts = torch._foreach_sub(weights, [self._anchors[p] for p in weights])
            torch._foreach_add_(gradients, drifts, alpha=self._mu)
            loss = loss + self._mu / 2 * torch.stack(torch._foreach_norm(drifts)).square().sum()
        if self._train.weight_decay:
            torch._foreach_add_(gradients, weights, alpha=self._train.weight_decay)
        if self._train.momentum:
            velocities = [self._velocities[p] for p in weights]
            torch._foreach_mul_(velocities, self._train.momentum)
            torch._foreach_add_(velocities, gradients)
            gradients = velocities
        if self._minus_rate.is_cpu:
            torch._foreach_addcmul_(weights, gradients, [self._minus_rate] * len(weights))
        else:  # two kernels in all, where that would launch one a tensor
            torch._foreach_add_(weights, torch._foreach_mul(gradients, self._minus_rate))
        return loss
