"""`details/`: what the report draws besides the metrics. A run needs none of it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from pydantic import BaseModel, ValidationError

from fedmix_common.data.records import Benchmark, Means
from fedmix_common.errors import StorageError
from fedmix_common.storage import write_atomically
from fedmix_common.tasks import Score

log = logging.getLogger("fedmix")
Stored = TypeVar("Stored", bound=BaseModel)

PARTITION_FILE = "partition.json"
_MOST_MEANS = 48
_MEANS_BYTES = 2**22


class Split(BaseModel):
    clients: dict[str, dict[int, int]]  # each client's records, by the index of their class


class ClassScores(BaseModel):
    round: int
    records: tuple[int, ...]
    correct: tuple[int, ...]
    confusion: list[list[int]] | None = None
    reliability: list[tuple[int, float, float]] = []


class Details:
    def __init__(self, folder: Path) -> None:
        self._partition = folder.parent / PARTITION_FILE
        self._split = folder / "split.json"
        self._classes = folder / "classes.json"
        self._means = folder / "means.safetensors"

    def save_split(self, benchmark: Benchmark) -> None:
        if not self._partition.exists():
            _write(self._partition, benchmark.partition_json())
        if not benchmark.schema.classes:
            return
        clients = {}
        for name, subset in benchmark.clients.items():
            classes, counts = subset.records.y[subset.rows].unique(return_counts=True)
            clients[name] = dict(zip(classes.tolist(), counts.tolist(), strict=True))
        _write(self._split, Split(clients=clients).model_dump_json())

    def save_score(self, round_number: int, score: Score) -> None:
        """Of the round that is delivered."""
        if tables := score.tables():
            records, correct = tables["records_by_class"], tables["correct_by_class"]
            scores = ClassScores(round=round_number, records=records, correct=correct, **tables)
            _write(self._classes, scores.model_dump_json())

    def save_means(self, pool: Means | None) -> None:
        """The first few. The pool is shuffled, so they are a fair sample and name no owner."""
        if not pool:
            self._means.unlink(missing_ok=True)
            return
        count = max(1, min(_MOST_MEANS, _MEANS_BYTES // pool.x[0].nbytes))
        sample = {"x": pool.x[:count].contiguous(), "y": pool.y[:count].contiguous()}
        _write(self._means, safetensors.torch.save(sample))

    def split(self) -> Split | None:
        return _read(self._split, Split)

    def class_scores(self) -> ClassScores | None:
        return _read(self._classes, ClassScores)

    def means(self) -> Means | None:
        with suppress(OSError, safetensors.SafetensorError):
            return Means(**safetensors.torch.load(self._means.read_bytes()))
        return None

    def clear(self) -> None:
        for path in (self._partition, self._split, self._classes, self._means):
            path.unlink(missing_ok=True)


def _write(path: Path, content: bytes | str) -> None:
    try:
        write_atomically(path, content)
    except StorageError as error:
        log.warning("%s The report will lack that part.", error)


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    with suppress(OSError, ValidationError):
        return kind.model_validate_json(path.read_bytes())
    return None
