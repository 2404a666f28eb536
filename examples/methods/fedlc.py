"""FedLC (Zhang et al., 2022): each logit is lowered by a margin that grows as its class is rarer.

fedmix run --set method.name=examples/methods/fedlc.py:FedLC --out runs/fedlc
"""

from torch.nn.functional import cross_entropy

import fedmix


class FedLC(fedmix.Method):
    def __init__(self, tau=0.5):
        self.tau = tau

    @fedmix.replayable
    def loss(self, model, x, y, client):
        margins = self.tau * client.class_counts.clamp(min=1e-8) ** -0.25
        return cross_entropy(model(x) - margins, y)
