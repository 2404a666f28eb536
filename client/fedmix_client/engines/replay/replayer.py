"""Takes a step by replay where that is shown to give the usual result."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedmix_client.engines.replay.batch_feeder import BatchFeeder
from fedmix_client.engines.replay.cuda_graph import Graphs
from fedmix_client.engines.replay.screening import Unrepeatable, record
from fedmix_client.engines.weights import copy_by_name, tensors_of
from fedmix_common.memory import is_out_of_memory
from fedmix_common.seeds import seeded_torch
from fedmix_common.tangent.draws import RngState

_log = logging.getLogger("fedmix")
_GPU_TOLERANCE = 1e-3  # of a tensor's change, since some GPU kernels add in no fixed order
_TRIAL_SEED = 0  # the trial is undone, so its draws reach no result

Step = Callable[..., Tensor]  # from input tensors to the loss; it updates the weights in place
# Whether a step may be replayed, by its inputs' shapes. Copies of a model share them.
Verdicts = dict[tuple[torch.Size, ...], bool]


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]  # the fixed addresses that `run` reads
    run: Callable[[], Tensor]

    def __call__(self, *inputs: Tensor) -> Tensor:
        torch._foreach_copy_(self.inputs, inputs)
        loss = self.run()
        return loss.clone() if loss.is_cuda else loss


class Replayer:
    """One kind of step, which changes only the model and `state`.

    Whatever differs between steps must be among their input tensors.
    """

    def __init__(
        self,
        make_step: Callable[[], Step],
        model: nn.Module,
        state: Sequence[Tensor],
        verdicts: Verdicts,
    ) -> None:
        self._make_step, self._model, self._state = make_step, model, state
        self._verdicts = verdicts
        self._graphs: Graphs | None = None
        self._recordings: dict[tuple[torch.Size, ...], _Recording | None] = {}
        self._feeders: dict[tuple[torch.Size, ...], BatchFeeder] = {}

    @property
    def is_replaying(self) -> bool:
        return any(self._recordings.values()) or bool(self._feeders)

    def one(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """The step's loss, or None if it cannot be replayed and so was not taken."""
        shapes = tuple([each.shape for each in inputs])
        if shapes not in self._recordings:
            self._recordings[shapes] = self._try_recording(inputs, self._verdicts.get(shapes))
            self._verdicts.setdefault(shapes, bool(self._recordings[shapes]))
        recording = self._recordings[shapes]
        return recording(*inputs) if recording else None

    def several(self, stacks: Sequence[Tensor]) -> Tensor | None:
        """A step for each entry of the stacks' first axis, with less work for the host."""
        shapes = tuple(each.shape[1:] for each in stacks)
        if not self._verdicts.get(shapes):
            return None
        if shapes not in self._feeders:
            device, example = stacks[0].device, [each[0] for each in stacks]
            start = _Snapshot(self._model, self._state, device)
            try:
                repeatable = partial(self._repeatable, device=device)
                self._feeders[shapes] = BatchFeeder(self._make_step(), example, repeatable)
            finally:
                start.restore()
        return self._feeders[shapes](*stacks)

    def _repeatable(self, step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
        if device.type != "cuda":
            return record(step, self._model, device).function()
        self._graphs = self._graphs or Graphs()
        return self._graphs.capture(step, device)

    def _try_recording(self, inputs: Sequence[Tensor], verdict: bool | None) -> _Recording | None:
        if verdict is False:
            return None
        device, step = inputs[0].device, self._make_step()
        fixed = [each.clone() for each in inputs]
        start = _Snapshot(self._model, self._state, device)
        try:
            if verdict is None and device.type == "cuda":
                record(lambda: step(*fixed), self._model, device)  # only for its screening
            recording = _Recording(fixed, self._repeatable(lambda: step(*fixed), device))
            if verdict is None:
                _verify(recording, step, inputs, start)
        except Exception as error:  # if the fault is the model's, it recurs in the usual step
            if is_out_of_memory(error):
                raise
            _log.debug("Steps are not replayed: %r", error)
            return None
        finally:
            start.restore()
        return recording


class _Snapshot:
    def __init__(self, model: nn.Module, state: Sequence[Tensor], device: torch.device) -> None:
        self._model, self._state = model, state
        self.saved = self.copies()
        self._draws = RngState(device)

    def copies(self) -> dict[str, Tensor]:
        return {name: each.detach().clone() for name, each in self._live().items()}

    def restore(self) -> None:
        copy_by_name(self._live(), self.saved)
        self._model.zero_grad()
        self._draws.rewind()

    def _live(self) -> dict[str, Tensor]:
        return tensors_of(self._model) | {f".{at}": each for at, each in enumerate(self._state)}


def _verify(recording: _Recording, step: Step, inputs: Sequence[Tensor], start: _Snapshot) -> None:
    """Two steps each way, one on other inputs, and under another seed than was recorded."""
    device = inputs[0].device
    others = [torch.empty_like(each).copy_(each.flip(list(range(each.dim())))) for each in inputs]

    def outcome(take: Step) -> list[Tensor]:
        start.restore()
        with seeded_torch(_TRIAL_SEED, device):
            losses = torch.stack([take(*others), take(*inputs)])
            next_draws = torch.rand(4, device=device)
        return [losses, next_draws, *start.copies().values()]

    wanted, found = outcome(step), outcome(recording)
    origins = [torch.zeros_like(each) for each in wanted[:2]] + list(start.saved.values())
    for usual, replayed, origin in zip(wanted, found, origins, strict=True):
        if torch.equal(usual, replayed):
            continue
        if usual.is_cuda and usual.is_floating_point():
            allowed = _GPU_TOLERANCE * (usual - origin).norm()
            if (usual - replayed).norm() <= allowed:
                continue
        raise Unrepeatable("a replayed step differed from the usual one")
