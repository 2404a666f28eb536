"""SCAFFOLD (Karimireddy et al., 2020, option II), around any other method.

A control estimates a client's gradient. The coordinator keeps them all, and sends a client its
drift: the whole move that the correction causes in a round, which it spreads over its steps.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedmix_common.experiment.learning import Train
from fedmix_common.methods.base import Method
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import Batches, ClientContext, ServerContext, Tensors, Update


class Scaffold(Method):
    def __init__(self, method: Method, train: Train) -> None:
        self._method, self._train = method, train
        self._mean: tuple[int, Tensors] = (0, {})  # a round, and the mean control in it

    def message_for(self, client: str, server: ServerContext) -> Tensors:
        drift = self._drift(client, server.records[client], server)
        return self._method.message_for(client, server) | {f"drift/{n}": drift[n] for n in drift}

    def train(self, model: nn.Module, batches: Batches, client: ClientContext) -> Tensors | None:
        weights, nudges = [], []
        for name, weight in model.named_parameters():
            if weight.requires_grad and (drift := client.message.get(f"drift/{name}")) is not None:
                weights.append(weight.detach())
                nudges.append(torch.empty_like(weight).copy_(drift).div_(len(batches)))
        return self._method.train(model, _Nudged(batches, weights, nudges), client)

    def aggregate(
        self, weights: Tensors, updates: Sequence[Update], server: ServerContext
    ) -> Tensors | None:
        controls = {
            f"control/{update.client}/{name}": (drift - update.delta[name])
            / self._reach(update.records, server)
            for update in updates
            for name, drift in self._drift(update.client, update.records, server).items()
        }
        server.state.update(controls)
        return self._method.aggregate(weights, updates, server)

    def local_names(self, model: nn.Module) -> Iterable[str]:
        return self._method.local_names(model)

    def prepare_blocks(
        self, model: nn.Module, blocks: Iterator[Block], client: ClientContext
    ) -> Iterator[Block]:
        return self._method.prepare_blocks(model, blocks, client)

    def _drift(self, client: str, records: int, server: ServerContext) -> Tensors:
        reach = self._reach(records, server)
        return {
            name: (server.state.get(f"control/{client}/{name}", 0.0) - mean) * reach
            for name, mean in self._mean_control(server).items()
        }

    def _mean_control(self, server: ServerContext) -> Tensors:
        if self._mean[0] != server.round:
            total = sum(server.records.values())
            means = {name: torch.zeros(own.shape) for name, own in server.parameters.items()}
            for client, records in sorted(server.records.items()):
                for name, mean in means.items():
                    if (control := server.state.get(f"control/{client}/{name}")) is not None:
                        mean.add_(control, alpha=records / total)
            self._mean = server.round, means
        return self._mean[1]

    def _reach(self, records: int, server: ServerContext) -> float:
        """How far a gradient of 1 takes this client in the round."""
        train = self._train
        return (train.steps or train.epochs * math.ceil(records / train.batch_size)) * server.lr


@dataclass(frozen=True)
class _Nudged:
    batches: Batches
    weights: list[Tensor]
    nudges: list[Tensor]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]:
        for batch in self.batches:
            yield batch
            if self.weights:
                torch._foreach_add_(self.weights, self.nudges)
