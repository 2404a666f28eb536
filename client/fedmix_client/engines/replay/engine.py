"""The eager loop, with each step replayed where its loss allows."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from fedmix_client.engines.eager import take_step
from fedmix_client.engines.engine import Deliver, Engine
from fedmix_client.engines.replay.replayer import Replayer, Step, Verdicts
from fedmix_client.engines.replay.screening import Unrepeatable, fingerprint
from fedmix_client.engines.replay.stream import Stream
from fedmix_client.engines.replica import Job, LocalRound, Replica
from fedmix_common.methods.base import overrides
from fedmix_common.methods.blocks import Block
from fedmix_common.methods.context import ClientContext, Loss, StepContext
from fedmix_common.seeds import seeded_torch
from fedmix_common.tangent import Lineariser


class ReplayEngine(Engine):
    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        self.verdicts: dict[Hashable, Verdicts] = defaultdict(dict)
        self.lanes = [Lane(replica, self.verdicts)]

    def train(self, jobs: Iterable[Job], deliver: Deliver, interrupted: Callable[[], bool]) -> None:
        lane = self.lanes[0]
        with seeded_torch(0, self.replica.device):
            for job in jobs:
                with lane.stream:
                    try:
                        local = lane.begin(job, self.weights, interrupted)
                        extras = job.method.train(self.replica.model, local.batches, local.client)
                        trained = local.finish(extras)
                    finally:
                        lane.stream.drain()
                deliver(job, trained)


class Lane:
    """A replica with its recordings. Use it only inside its `stream`."""

    def __init__(self, replica: Replica, verdicts: dict[Hashable, Verdicts]) -> None:
        self.replica, self.stream, self._verdicts = replica, Stream(replica.device), verdicts
        self._replayers: dict[Hashable, tuple[Replayer, Any]] = {}  # with the method's attributes

    @property
    def is_replaying(self) -> bool:
        return any(replayer.is_replaying for replayer, _ in self._replayers.values())

    def begin(
        self, job: Job, weights: dict[str, Tensor], interrupted: Callable[[], bool], scale: int = 1
    ) -> LocalRound:
        self.stream.follow()
        self._usable: dict[Hashable, Replayer | None] = {}  # for this client
        # A user's own loop may freeze layers or change the model's mode between steps.
        is_custom = self.replica.experiment.method.is_custom
        self._may_replay = not (is_custom and overrides(job.method, "train"))
        self._local = LocalRound(self.replica, job, weights, self._step, interrupted, scale)
        return self._local

    def take_all(self, loss_of: Loss, run: Block) -> Tensor | None:
        """Replay batches of one size with less work for the host, if one such has been before."""
        replayer = self._replayer_for(loss_of, run.y)
        stacks = (each.unflatten(0, (len(run.sizes), -1)) for each in _inputs(run.x, run.y))
        return replayer.several(list(stacks)) if replayer else None

    def _step(
        self, replica: Replica, client: ClientContext, loss_of: Loss, x: Tensor, y: Any
    ) -> Tensor:
        # By size alone, so that how a step is taken never depends on what was trained before.
        if x.is_cuda or x.shape[0] == self._local.batches.full_size:
            replayer = self._replayer_for(loss_of, y)
            if replayer and (loss := replayer.one(_inputs(x, y))) is not None:
                return loss
        return take_step(replica, client, loss_of, x, y)

    def _replayer_for(self, loss_of: Any, y: Any) -> Replayer | None:
        if not (self._may_replay and hasattr(loss_of, "is_replayable")):
            return None
        form = tuple([part is None for part in y]) if isinstance(y, tuple) else ()
        key = getattr(loss_of, "__func__", loss_of), form
        if key not in self._usable:
            self._usable[key] = self._checked_replayer(key, loss_of, type(y), form)
        return self._usable[key]

    def _checked_replayer(
        self, key: Hashable, loss_of: Any, kind: type, form: tuple[bool, ...]
    ) -> Replayer | None:
        """None if the method's attributes are not those that the recording has frozen."""
        if not (hasattr(loss_of, "__self__") and (kind is Tensor or hasattr(kind, "_fields"))):
            return None
        try:
            attributes = fingerprint(vars(loss_of.__self__))
            if key not in self._replayers:
                self._replayers[key] = self._new_replayer(key, loss_of, kind, form)
        except (Unrepeatable, TypeError, RuntimeError):  # the last two if it cannot be copied
            return None
        replayer, recorded = self._replayers[key]
        return replayer if attributes == recorded else None

    def _new_replayer(
        self, key: Hashable, loss_of: Any, kind: type, form: tuple[bool, ...]
    ) -> tuple[Replayer, Any]:
        # Trial steps must not touch the client's method. A copy's tensors match no other's.
        twin = MethodType(loss_of.__func__, copy.deepcopy(loss_of.__self__))
        attributes = fingerprint(vars(twin.__self__))
        make_step = partial(_make_step, self.replica, twin, kind, form)
        state, verdicts = self.replica.optimiser.state, self._verdicts[key, repr(attributes)]
        return Replayer(make_step, self.replica.model, state, verdicts), attributes


class _AnyClient(StepContext):
    """A loss that reads any more of the client fails here, and so is taken eagerly."""

    def __getattr__(self, name: str) -> Any:
        raise Unrepeatable(f"the loss reads client.{name}")


def _make_step(replica: Replica, loss_of: MethodType, kind: type, form: tuple[bool, ...]) -> Step:
    client = _AnyClient(replica.task, replica.class_counts)
    attributes = fingerprint(vars(loss_of.__self__))

    def step(x: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        y = kind(*(None if is_none else next(given) for is_none in form)) if form else tensors[0]
        loss = take_step(replica, client, loss_of, x, y)
        # A lineariser knows only the model, so it alone may outlast a client.
        caches = any(not isinstance(kept, Lineariser) for kept in client.cache.values())
        if caches or fingerprint(vars(loss_of.__self__)) != attributes:
            raise Unrepeatable("the loss keeps values from step to step")
        return loss

    return step


def _inputs(x: Tensor, y: Any) -> list[Tensor]:
    return [x, *[part for part in y if part is not None]] if isinstance(y, tuple) else [x, y]
