"""Add FedMix to a federated PyTorch loop of your own. No coordinator or worker is involved.

python examples/own_loop.py

Only the two places marked FedMix differ from FedAvg.
"""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import fedmix

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=20)
rounds = parser.parse_args().rounds

torch.manual_seed(0)
x, y = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
x = ((x - x.mean()) / x.std()).float()
test, train = torch.randperm(len(y)).tensor_split([360])
clients = [train[y[train] // 2 == pair] for pair in range(5)]  # two digits each

# FedMix: each client shares the means of its records once, and everyone gets them all.
shared = [fedmix.make_means(x[rows], y[rows], num_classes=10, group_size=50) for rows in clients]
pool_x, pool_y = (torch.cat(parts) for parts in zip(*shared, strict=True))


def train_locally(model: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in rows[torch.randperm(len(rows))].split(10):
        # FedMix: this takes the place of cross_entropy(model(x[batch]), y[batch]).
        pick = torch.randint(len(pool_x), (1,))
        loss = fedmix.fedmix_loss(model, x[batch], y[batch], pool_x[pick], pool_y[pick], lam=0.05)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model.state_dict()


model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
for number in range(1, rounds + 1):
    trained = [(len(rows), train_locally(copy.deepcopy(model), rows)) for rows in clients]
    model.load_state_dict(
        {
            name: sum(records * weights[name] for records, weights in trained) / len(train)
            for name in model.state_dict()
        }
    )
    accuracy = (model(x[test]).argmax(1) == y[test]).float().mean()
    print(f"Round {number}: accuracy {accuracy:.1%}")
