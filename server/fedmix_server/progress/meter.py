"""Adds up where a round's time and bytes go."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from fedmix_server.storage.metrics import RoundMetrics


class Meter:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[phase] += time.perf_counter() - started

    def count(self, payload: str, size: int) -> None:
        self._bytes[payload] += size

    def close_round(self, metrics: RoundMetrics) -> None:
        metrics.phase_seconds = {phase: round(spent, 6) for phase, spent in self._seconds.items()}
        metrics.tensor_bytes = {payload: size for payload, size in self._bytes.items() if size}
        self._seconds.clear()
        self._bytes.clear()
