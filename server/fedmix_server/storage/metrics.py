"""`metrics.jsonl`: one line a round."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from fedmix_common.errors import StorageError
from fedmix_common.figures import METRICS, Figures

if TYPE_CHECKING:  # it imports torch, which `fedmix status` does without
    from fedmix_common.tasks import Score

METRICS_FILE = "metrics.jsonl"
_MOST_NAMED = 10
_MOST_TABULATED = 5  # classes. The tables of more would make a line long


class SiteScore(BaseModel):
    accuracy: float | None = None
    records: int
    auc: float | None = None
    r2: float | None = None
    rmse: float | None = None


class RoundMetrics(Figures):
    """The figures are on the coordinator's test set, or else pooled over the sites."""

    round: int
    loss: float | None  # the clients' mean training loss, which a budget keeps from leaving
    test_loss: float | None = None
    tested_at: Literal["coordinator", "sites"] | None = None
    validation_loss: float | None = None
    validation_records: int | None = None
    best_round: int | None = None  # so far, by validation loss; None if the last is delivered
    seconds: float
    clients: int
    participants: list[str]
    workers: list[str]
    sites: dict[str, SiteScore] = Field({})  # on each site's own held-out records
    sites_accuracy: float | None = None
    personal: dict[str, SiteScore] = Field(
        {}
    )  # of each client, after the last round and fine-tuning
    personal_accuracy: float | None = None
    personal_r2: float | None = None
    absent: list[str] = Field([])  # sites that the round closed without
    unjoined: int = 0  # how many more are expected, and have not come yet
    unscored: list[str] = Field([])  # sites that have no part in `sites`
    below_chance: list[str] = Field([])  # sites at which a random answer would do better
    phase_seconds: dict[str, float] = Field(
        {}
    )  # means, train, aggregate, evaluate, fine-tune and record
    tensor_bytes: dict[str, int] = Field({})  # by the name of the payload

    @property
    def wall_seconds(self) -> float:
        """With the wait for the last round's evaluation and checkpoint, which `seconds` omits."""
        return self.seconds + self.phase_seconds.get("record", 0.0)

    def set_score(self, score: "Score", tested_at: Literal["coordinator", "sites"]) -> None:
        for name, value in (dict.fromkeys(METRICS) | stored_figures(score)).items():
            setattr(self, name, value)
        self.test_loss, self.tested_at = score.loss, tested_at

    def set_site_scores(self, sites: Mapping[str, SiteScore], total: "Score | None") -> None:
        """Without the `total`, only those figures are known that follow from the sites' own."""
        self.sites = dict(sorted(sites.items()))
        if total:
            self.set_score(total, "sites")
        else:
            self.accuracy, self.rmse = _mean(sites, "accuracy"), _mean(sites, "rmse", power=2)
            self.headline = "accuracy" if self.rmse is None else "r2"
            self.test_records, self.tested_at = sum(own.records for own in sites.values()), "sites"
        self.sites_accuracy = self.accuracy

    def set_personal(self, clients: Mapping[str, SiteScore], total: "Score | None") -> None:
        self.personal = dict(sorted(clients.items()))
        figures = total.figures() if total else {"accuracy": _mean(clients, "accuracy")}
        self.personal_accuracy, self.personal_r2 = figures.get("accuracy"), figures.get("r2")


def stored_figures(score: "Score") -> dict[str, Any]:
    """The fields of `Figures`."""
    figures = score.figures()
    figures.update(headline=score.headline, test_records=score.records)
    if score.task.outputs <= _MOST_TABULATED and (tables := score.tables()):
        bands = [(n, round(a, 5), round(b, 5)) for n, a, b in tables["reliability"]]
        figures.update(confusion=tables.get("confusion"), reliability=bands)
    if (missing := figures.get("missing_classes")) is not None:
        figures.update(
            classes=score.task.outputs, missing=len(missing), missing_classes=missing[:_MOST_NAMED]
        )
    return figures


def _mean(scores: Mapping[str, SiteScore], figure: str, power: int = 1) -> float | None:
    values = [getattr(own, figure) for own in scores.values()]
    if None in values:
        return None
    records = [own.records for own in scores.values()]
    return float(fmean([value**power for value in values], records) ** (1 / power))


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, metrics: RoundMetrics) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(metrics.model_dump_json().encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(f"Cannot write {self._path}: {error.strerror}.") from error

    def __iter__(self) -> Iterator[RoundMetrics]:
        for number, line in enumerate(self._whole_lines(), 1):
            try:
                yield RoundMetrics.model_validate_json(line)
            except ValidationError:
                raise StorageError(f"Line {number} of {self._path} is damaged.") from None

    def count(self) -> int:
        return sum(1 for _ in self._whole_lines())

    def keep_first(self, rounds: int) -> None:
        """Drop the rounds that will be trained again, and any line that a crash cut short."""
        if self._path.exists():
            lines = zip(range(rounds), self._whole_lines(), strict=False)
            os.truncate(self._path, sum(len(line) for _, line in lines))

    def _whole_lines(self) -> Iterator[bytes]:
        if self._path.exists():
            with self._path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))
