"""Feeds a step its batches from buffers on the device, so that the host has only to launch it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MOST_BATCHES = 128
_MOST_VALUES = 2**23  # of a buffer


class BatchFeeder:
    def __init__(
        self,
        step: Callable[..., Tensor],
        example: Sequence[Tensor],
        repeatable: Callable[[Callable[[], Tensor]], Callable[[], Tensor]],
    ) -> None:
        """`repeatable` records a function. It calls it, and so trains."""
        largest = max(each.numel() for each in example)
        # Recording takes up to three steps.
        capacity = max(3, min(MOST_BATCHES, _MOST_VALUES // largest))
        self._buffers = [each.expand(capacity, *each.shape).contiguous() for each in example]
        self._position = torch.zeros(1, dtype=torch.long, device=example[0].device)
        self._losses = torch.zeros(capacity, device=example[0].device)

        def next_step() -> Tensor:
            loss = step(*(each.index_select(0, self._position)[0] for each in self._buffers))
            self._losses.index_copy_(0, self._position, loss.float()[None])
            return self._position.add_(1)

        self._next_step = repeatable(next_step)

    def __call__(self, *stacks: Tensor) -> Tensor:
        """One step for each entry of the stacks' first axis. Returns their losses."""
        loads = zip(*(each.split(len(self._losses)) for each in stacks), strict=True)
        return torch.cat([self._carry(load) for load in loads])

    def _carry(self, stacks: Sequence[Tensor]) -> Tensor:
        count = len(stacks[0])
        torch._foreach_copy_([each[:count] for each in self._buffers], list(stacks))
        self._position.zero_()
        for _ in range(count):
            self._next_step()
        return self._losses[:count].clone()
