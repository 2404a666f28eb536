"""A run's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedmix_server.progress.status import Activity, RunStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(status: RunStatus) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, meaning, value in (
            ("round", "The last recorded round.", status.round),
            ("rounds", "The most rounds that the run will have.", status.rounds),
            ("best_round", "The round whose model would be delivered.", status.best_round),
            ("accuracy_ratio", "The best or latest evaluation's accuracy.", status.accuracy),
            ("training_loss", "The last round's mean training loss.", status.loss),
            ("round_duration_seconds", "A recent round's length.", status.seconds_per_round),
            ("remaining_seconds", "An estimate of the time left.", status.seconds_left),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"fedmix_{name}", meaning, value)

        scores = GaugeMetricFamily("fedmix_score", "That evaluation's figures.", labels=["metric"])
        for name, value in (status.score.values() if status.score else {}).items():
            scores.add_metric([name], value)
        yield scores

        traffic = CounterMetricFamily("fedmix_tensor_bytes", "Tensors moved.", labels=["kind"])
        for kind, size in status.tensor_bytes.items():
            traffic.add_metric([kind], size)
        yield traffic

        workers = GaugeMetricFamily("fedmix_workers", "Connected workers.", labels=["activity"])
        counts = Counter(worker.activity for worker in status.workers)
        for activity in get_args(Activity):
            workers.add_metric([activity], counts[activity])
        yield workers

        labels = ["worker", "device"]
        each = GaugeMetricFamily("fedmix_worker_info", "A connected worker.", labels=labels)
        for worker in status.workers:
            each.add_metric([worker.name, worker.device or ""], 1)
        yield each
