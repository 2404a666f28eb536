"""`metrics.jsonl`: one line a round."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedmix_common.errors import StorageError

METRICS_FILE = "metrics.jsonl"


class SiteScore(BaseModel):
    accuracy: float
    records: int


class RoundMetrics(BaseModel):
    round: int
    accuracy: float | None = None  # on the coordinator's test set, or else pooled over the sites
    loss: float  # the clients' mean training loss
    test_loss: float | None = None
    test_records: int | None = None  # behind `accuracy`
    tested_at: Literal["coordinator", "sites"] | None = None
    guessing: float | None = None  # the accuracy of knowing nothing about a record
    seconds: float
    clients: int
    participants: list[str]
    workers: list[str]
    sites: dict[str, SiteScore] = {}  # on each site's own held-out records
    sites_accuracy: float | None = None
    personal: dict[str, SiteScore] = {}  # of each client, after the last round and fine-tuning
    personal_accuracy: float | None = None
    absent: list[str] = []  # sites that the round closed without
    unjoined: int = 0  # how many more are expected, and have not come yet
    unscored: list[str] = []  # sites that have no part in `sites`
    below_chance: list[str] = []  # sites at which a random answer would do better
    phase_seconds: dict[str, float] = {}  # means, train, aggregate, evaluate, fine-tune and record
    tensor_bytes: dict[str, int] = {}  # by the name of the payload

    @property
    def wall_seconds(self) -> float:
        """With the wait for the last round's evaluation and checkpoint, which `seconds` omits."""
        return self.seconds + self.phase_seconds.get("record", 0.0)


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
