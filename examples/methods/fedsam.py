"""FedSAM (Qu et al., 2022): descend along the gradient at the worst weights nearby.

fedmix run --set method.name=examples/methods/fedsam.py:FedSAM --out runs/fedsam
"""

import torch

import fedmix


class FedSAM(fedmix.Method):
    def __init__(self, rho=0.05):
        self.rho = rho

    def train(self, model, batches, client):
        for x, y in batches:
            self.loss(model, x, y, client).backward()
            weights = [w for w in model.parameters() if w.grad is not None]
            norm = torch.stack([w.grad.norm() for w in weights]).norm()
            ascent = [self.rho * w.grad / (norm + 1e-12) for w in weights]

            shift(weights, ascent, +1)
            client.optimiser.zero_grad()
            self.loss(model, x, y, client).backward()
            shift(weights, ascent, -1)
            client.optimiser.step()


@torch.no_grad()
def shift(weights, steps, sign):
    for w, step in zip(weights, steps, strict=True):
        w.add_(step, alpha=sign)
