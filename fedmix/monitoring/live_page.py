"""What the monitor serves: the live page, the status as JSON, and metrics."""

import threading
import time

from fedmix.monitoring import prometheus
from fedmix.report.curves import draw_curves, history_of
from fedmix.report.rendering import TEMPLATES, render
from fedmix_common.experiment import Experiment
from fedmix_common.figures import Metric
from fedmix_server.progress.status import RunStatus
from fedmix_server.storage.run_folder import RunFolder

_REST = 20  # times as long as drawing took, since the coordinator shares our interpreter


class LivePage:
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self._is_sites_run = experiment.is_sites_run
        self._folder = folder
        self._status = RunStatus(rounds=experiment.rounds).after(folder.metrics)
        self._drawing = threading.Lock()
        self._curves = ""
        self._drawn_round = 0
        self._next_drawing = 0.0

    def update(self, status: RunStatus) -> None:
        self._status = status

    def answer(self, path: str) -> tuple[str, bytes] | None:
        """The content type and the content, if there is anything at `path`."""
        status = self._status.without_devices() if self._is_sites_run else self._status
        match path:
            case "/":
                name, curves = (
                    self._folder.path.resolve().name,
                    self._curves_at(status.round, status.headline),
                )
                page = render("live", name=name, status=status, curves=curves)
                return "text/html; charset=utf-8", page.encode()
            case "/live.js":
                return "text/javascript", (TEMPLATES / "live.js").read_bytes()
            case "/status.json":
                return "application/json", status.model_dump_json().encode()
            case "/metrics":
                return prometheus.CONTENT_TYPE, prometheus.exposition(status)
        return None

    def _curves_at(self, round_number: int, metric: Metric) -> str:
        with self._drawing:
            if round_number != self._drawn_round and time.monotonic() >= self._next_drawing:
                began = time.thread_time()
                self._curves = draw_curves([[history_of(self._folder.metrics, metric)]], metric)
                self._drawn_round = round_number
                self._next_drawing = time.monotonic() + _REST * (time.thread_time() - began)
            return self._curves
