"""MOON (Li, He and Song, 2021): pull representations to the global model's, away from one's last.

fedmix run --set method.name=examples/methods/moon.py:Moon --out runs/moon

The representation is what the last linear layer takes. For the paper's projection head, put one in
the model.
"""

import copy

import torch
from torch.nn.functional import cosine_similarity, cross_entropy

import fedmix


class Moon(fedmix.Method):
    def __init__(self, mu=1.0, temperature=0.5):
        self.mu, self.temperature = mu, temperature

    def train(self, model, batches, client):
        self.others = [copy.deepcopy(model).eval() for _ in ("global", "previous")]
        if client.state:
            self.others[1].load_state_dict(client.state)
        super().train(model, batches, client)
        client.state = model.state_dict()

    def loss(self, model, x, y, client):
        z, logits = represent(model, x)
        with torch.no_grad():
            targets = [represent(other, x)[0] for other in self.others]
        similarity = torch.stack([cosine_similarity(z, target) for target in targets], dim=1)
        contrastive = cross_entropy(similarity / self.temperature, torch.zeros_like(y))
        return cross_entropy(logits, y) + self.mu * contrastive


def represent(model, x):
    head = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    inputs = []
    with head.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
        logits = model(x)
    return inputs[0], logits
