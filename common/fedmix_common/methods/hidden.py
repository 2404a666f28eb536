"""Mixing at a hidden layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from fedmix_common.methods.base import Method
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import Batches, ClientContext
from fedmix_common.methods.mixing import Mixing


@dataclass
class HiddenMixing(Method):
    """A mixed step trains only the layers above the mix point, so a plain step follows it."""

    mixing: Mixing

    def train(self, model: nn.Module, batches: Batches, client: ClientContext) -> None:
        for x, y in batches:
            if y.partner is not None:
                client.step(self.mixing.loss, x, y)
            client.step(self.mixing.loss, x, y.unmixed())

    def prepare_blocks(
        self, model: nn.Module, blocks: Iterator[Block], client: ClientContext
    ) -> Iterator[Block]:
        return self.mixing.prepare_blocks(model, blocks, client)
