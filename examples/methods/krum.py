"""Krum (Blanchard et al., 2017): keep the update that is closest to its nearest neighbours.

fedmix run --set method.name=examples/methods/krum.py:Krum --set partition.kind=iid --out runs/krum

It bears `f` harmful clients. With `m` above 1 it averages the best `m`, as Multi-Krum does.
"""

import torch

import fedmix


class Krum(fedmix.Method):
    def __init__(self, f=1, m=1):
        self.f, self.m = f, m

    def aggregate(self, weights, updates, server):
        n = len(updates)
        if n <= 2 * self.f + 2:
            raise ValueError(f"Krum needs more than 2f + 2 = {2 * self.f + 2} updates, not {n}")
        vectors = torch.stack([torch.cat([d.flatten() for d in u.delta.values()]) for u in updates])
        distances = torch.cdist(vectors.double(), vectors.double()).square()
        scores = distances.sort().values[:, 1 : n - self.f - 1].sum(1)  # n - f - 2 neighbours
        best = [updates[i] for i in scores.argsort(stable=True)[: self.m]]
        return {
            name: w + sum(u.delta[name] for u in best) / len(best) for name, w in weights.items()
        }
