"""One small batch leaves most of a GPU idle, so there clients train side by side."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice

from fedmix_client.engines.engine import Deliver
from fedmix_client.engines.replay.engine import Lane, ReplayEngine
from fedmix_client.engines.replica import Interrupted, Job, LocalRound, Replica, Trained
from fedmix_client.engines.tuning import count_lanes
from fedmix_client.engines.weights import share_memory
from fedmix_common.methods.base import overrides
from fedmix_common.seeds import seeded_torch

Training = Generator[Trained | None, None, None]  # None between steps, and the result at the end


class SideBySideEngine(ReplayEngine):
    """No client's result depends on the others, or on the number of lanes."""

    def __init__(
        self,
        replica: Replica,
        make_replica: Callable[[], Replica],
        steps_at_once: int,
        most_lanes: int | None = None,
    ) -> None:
        super().__init__(replica)
        self._make_replica, self._at_once = make_replica, steps_at_once
        self._most_lanes = most_lanes

    def train(self, jobs: Iterable[Job], deliver: Deliver, interrupted: Callable[[], bool]) -> None:
        rest = iter(jobs)
        waiting = deque(islice(rest, 1))
        if waiting and overrides(waiting[0].method, "train"):  # its loop cannot be paused
            return super().train(chain(waiting, rest), deliver, interrupted)
        active: dict[Lane, tuple[Job, Training]] = {}
        with seeded_torch(0, self.replica.device):
            try:
                while waiting or active:
                    while waiting and (lane := self._free_lane(active)):
                        job = waiting.popleft()
                        active[lane] = job, self._training(lane, job)
                        waiting.extend(islice(rest, 1))
                    for lane, (job, training) in list(active.items()):
                        if interrupted():
                            raise Interrupted
                        with lane.stream:
                            trained = next(training)
                        if trained:
                            del active[lane]
                            deliver(job, trained)
            finally:
                for lane in active:
                    lane.stream.drain()
        return None

    def _training(self, lane: Lane, job: Job) -> Training:
        """`Method.train`, with a pause after each step in which the other lanes are fed."""
        local = lane.begin(job, self.weights, lambda: False, 4 if self._at_once > 1 else 1)
        for block in local.batches.blocks():
            local.batches.full_size = block.full_size
            for run in block.runs(self._at_once):
                losses = lane.take_all(job.method.loss, run) if len(run.sizes) > 1 else None
                if losses is None:
                    for x, y in run:
                        local.client.step(job.method.loss, x, y)
                else:
                    local.losses.add(losses, len(run.sizes))
                yield None
                if local.losses.is_due:
                    yield from _fetch_losses(lane, local)
                    local.losses.read()
        yield from _fetch_losses(lane, local)
        yield local.finish(None)

    def _free_lane(self, active: dict[Lane, tuple[Job, Training]]) -> Lane | None:
        if len(active) < len(self.lanes):
            return next(lane for lane in self.lanes if lane not in active)
        # A model that can be replayed is known to keep no state and make no draws in Python.
        if not self.lanes[0].is_replaying:
            return None
        self._most_lanes = self._most_lanes or count_lanes(self.replica.device)
        if len(self.lanes) >= self._most_lanes:
            return None
        replica = self._make_replica()
        if share_memory(replica.model, self.replica.model):  # the factory hands out the same layers
            self._most_lanes = len(self.lanes)
            return None
        self.lanes.append(Lane(replica, self.verdicts))
        return self.lanes[-1]


def _fetch_losses(lane: Lane, local: LocalRound) -> Generator[None, None, None]:
    """Waiting for them would leave the other lanes unfed."""
    local.losses.fetch()
    while lane.stream.is_busy():
        yield None
