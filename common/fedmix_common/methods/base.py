"""A federated method. As it stands this is FedAvg, and each other method overrides a part."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import (
    Batches,
    ClientContext,
    ServerContext,
    Tensors,
    Update,
)
from fedmix_common.models.outputs import as_logits, widen

_Loss = TypeVar("_Loss", bound=Callable[..., Tensor])


def replayable(loss: _Loss) -> _Loss:
    """Let a loss be recorded once and replayed, which runs none of its Python again.

    So it must compute the same way in every step, from the model, `x`, `y`, the method's options
    and `client.class_counts`. One that reads more of `client` is simply not replayed.
    """
    vars(loss)["is_replayable"] = True
    return loss


class Method:
    """A new instance is made for each client in each round, and one for the coordinator."""

    @replayable
    def loss(self, model: nn.Module, x: Tensor, y: Any, client: ClientContext) -> Tensor:
        """One batch's loss, as one number."""
        return client.task.losses(widen(as_logits(model(x))), y).mean()

    def train(self, model: nn.Module, batches: Batches, client: ClientContext) -> Tensors | None:
        """Train `model` in place for one round. What it returns is the update's `extras`."""
        for x, y in batches:
            client.step(self.loss, x, y)
        return None

    def aggregate(
        self, weights: Tensors, updates: Sequence[Update], server: ServerContext
    ) -> Tensors | None:
        """The next weights, by name. Any that it leaves out follow `aggregate.rule`."""
        return None

    def message_for(self, client: str, server: ServerContext) -> Tensors:
        """What the coordinator sends a client besides the model, as its `client.message`."""
        return {}

    def local_names(self, model: nn.Module) -> Iterable[str]:
        """The keys of the `state_dict` that each client keeps to itself."""
        return ()

    def prepare_blocks(
        self, model: nn.Module, blocks: Iterator[Block], client: ClientContext
    ) -> Iterator[Block]:
        """Work on many batches at once, such as drawing what they are mixed with."""
        return blocks


def overrides(method: Method, hook: str) -> bool:
    return getattr(type(method), hook) is not getattr(Method, hook)
