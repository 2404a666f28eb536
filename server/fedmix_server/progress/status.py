"""A run at one moment. The terminal, the live page and `fedmix status` all show this."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, computed_field

from fedmix_common.figures import Figures, Metric
from fedmix_server.storage.metrics import RoundMetrics, SiteScore

# In the order in which workers are listed when there are too many to show.
Activity = Literal[
    "training", "fine-tuning", "making means", "evaluating", "summing", "loading data", "idle"
]

_PACE_ROUNDS = 20


class WorkerStatus(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    device: str | None  # None until it is ready, and where a site's is withheld
    activity: Activity
    clients: int  # in its present task


class ScoreBasis(Figures):
    """A score, and what it rests on. The fields mean what they do in `RoundMetrics`."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    tested_at: Literal["coordinator", "sites"] | None
    sites: dict[str, SiteScore]
    unscored: list[str]
    below_chance: list[str]


class Attendance(BaseModel):
    model_config = ConfigDict(frozen=True)

    absent_since: dict[str, int] = {}  # a round, for each site that has not been in one since
    rounds_missed: dict[str, int] = {}
    unjoined: int = 0  # sites that have never come
    rounds_short: int = 0  # the first rounds, for which some site had not come yet

    def after(self, metrics: RoundMetrics) -> "Attendance":
        since = {site: self.absent_since.get(site, metrics.round) for site in metrics.absent}
        return Attendance(
            absent_since=since,
            rounds_missed=Counter(self.rounds_missed) + Counter(metrics.absent),
            unjoined=metrics.unjoined,
            rounds_short=metrics.round if metrics.unjoined else self.rounds_short,
        )


class RunStatus(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    state: Literal["running", "stopped", "finished", "diverged", "failed"] = "running"
    error: str | None = None
    round: int = 0  # the last that is recorded
    rounds: int
    best_round: int | None = None  # so far, if that is delivered. The run may then stop early
    accuracy: float | None = None  # of the best round, or else of the latest evaluation
    score: ScoreBasis | None = None  # likewise
    attendance: Attendance = Attendance()
    loss: float | None = None
    seconds: float = 0.0
    seconds_per_round: float | None = None  # recently
    tensor_bytes: dict[str, int] = {}
    waiting_for: str | None = None
    workers: list[WorkerStatus] = []
    silent_seconds: float = 0.0  # since a running coordinator last wrote its status

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds_left(self) -> float | None:
        """If the run takes all its rounds."""
        if self.state != "running" or self.seconds_per_round is None:
            return None
        return self.seconds_per_round * (self.rounds - self.round)

    @property
    def headline(self) -> Metric:
        return self.score.headline if self.score else "accuracy"

    def value(self, metric: Metric) -> float | None:
        return self.score.value(metric) if self.score else None

    def after(self, rounds: Iterable[RoundMetrics]) -> Self:
        number, best, loss, seconds = self.round, self.best_round, self.loss, self.seconds
        pace, sizes = self.seconds_per_round or 0.0, Counter(self.tensor_bytes)
        score, attendance = self.score, self.attendance
        for metrics in rounds:
            number, loss = metrics.round, metrics.loss
            if metrics.is_scored or metrics.best_round:
                best = metrics.best_round
            if best in (None, number) and (metrics.is_scored or best):
                score = ScoreBasis.model_validate(metrics) if metrics.is_scored else None
            attendance = attendance.after(metrics)
            seconds += metrics.wall_seconds
            sizes.update(metrics.tensor_bytes)
            # A running mean, which forgets the first round because that one also warms up.
            pace += (metrics.wall_seconds - pace) / min(max(number - 1, 1), _PACE_ROUNDS)
        return self.model_copy(
            update={
                "round": number,
                "best_round": best,
                "accuracy": score.accuracy if score else None,
                "score": score,
                "attendance": attendance,
                "loss": loss,
                "seconds": seconds,
                "seconds_per_round": pace or None,
                "tensor_bytes": dict(sizes),
            }
        )

    def without_devices(self) -> Self:
        workers = [worker.model_copy(update={"device": None}) for worker in self.workers]
        return self.model_copy(update={"workers": workers})
