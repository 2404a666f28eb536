"""FedNova (Wang et al., 2020): average each client's change per step, so more steps weigh no more.

fedmix run --set method.name=examples/methods/fednova.py:FedNova --out runs/fednova
"""

import fedmix


class FedNova(fedmix.Method):
    def __init__(self, momentum=0.0):
        self.rho = momentum  # give it train.momentum

    def train(self, model, batches, client):
        super().train(model, batches, client)
        tau, rho = len(batches), self.rho
        return {"a": (tau - rho * (1 - rho**tau) / (1 - rho)) / (1 - rho)}

    def aggregate(self, weights, updates, server):
        total = sum(u.records for u in updates)
        tau_eff = sum(u.records / total * u.extras["a"] for u in updates)
        return {
            name: weights[name]
            + tau_eff * sum(u.records / total * u.delta[name] / u.extras["a"] for u in updates)
            for name in server.parameters
        }
