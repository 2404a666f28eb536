"""Tensors on their way to workers."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from fedmix_common.methods.context import Tensors
from fedmix_common.pretrained import store
from fedmix_common.tensors.codec import join_groups, pack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import header_of, messages_of

_serials = itertools.count(1)


class Payload:
    """Named tensors, cut into messages once for all workers."""

    def __init__(self, name: str, flat: FlatTensors, digest: str = "") -> None:
        self.name, self.size = name, len(flat.buffer)
        self.id = digest or str(next(_serials))
        header = pb.CoordinatorMessage(payload=header_of(name, flat.layout))
        self.messages = list(messages_of(header, flat))

    @cached_property
    def sha256(self) -> str:
        hashed = hashlib.sha256()
        for message in self.messages:
            hashed.update(message.chunk)
        return hashed.hexdigest()


class ModelPayloads:
    """Keeps the last model's, so that a worker which holds it is not sent it again."""

    def __init__(self, base: FlatTensors, digest: str) -> None:
        self._base = [Payload("base", base, digest)] if base.layout else []
        self._last: tuple[FlatTensors, Payload] | None = None

    def of(self, weights: FlatTensors) -> list[Payload]:
        if not self._last or self._last[0] is not weights:
            self._last = None  # frees it first
            self._last = weights, Payload("model", weights)
        return [*self._base, self._last[1]]


@lru_cache(maxsize=1)
def backbone_payload(digest: str) -> Payload:
    return Payload("backbone", pack(store.as_tensors(digest)), digest)


def for_each(name: str, tensors: Mapping[str, Tensors], clients: Sequence[str]) -> list[Payload]:
    """A payload with the tensors of each of a task's clients, if there are any."""
    joined = join_groups({str(n): tensors.get(client, {}) for n, client in enumerate(clients)})
    return [Payload(name, pack(joined))] if joined else []
