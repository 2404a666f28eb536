"""What a site adds to a sum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fedmix_common.masking.words import Words


class Member(NamedTuple):
    name: str
    identity: str  # its public key, which is the same in every run
    records: int


@dataclass(frozen=True)
class Addend:
    tensors: Mapping[str, Tensor]  # int64, float32 or float64: see `Words.for_addends`
    records: int  # that it rests on, which everyone is told. With none, it holds zeros
    check: Callable[[Sequence[Member]], None] = lambda members: None  # before the upload
    commit: Callable[[Sequence[Member]], None] = lambda members: None  # before the sum is opened
    words: Words | None = None  # in place of those for the tensors' types
