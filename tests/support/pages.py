"""Runs with awkward names, and the pages about them."""

import html
import re
from contextlib import contextmanager

import numpy as np

from fedmix.monitoring.attaching import observed
from fedmix.planning import plan_server
from support.federation import small

AWKWARD = ["<img src=x onerror=alert(1)>", "$x^$", "[bold]{{7*7}}"]


def pictures_experiment(folder, settings=None):
    rng = np.random.default_rng(0)
    y = np.arange(150) % 3
    x = (rng.random((150, 6, 6)) * 50 + 90 * y[:, None, None]).astype("uint8")
    np.savez(path := folder / "pictures.npz", x=x, y=y, classes=AWKWARD)
    keys = {"data.source": "files", "data.path": str(path), "partition.records_per_client": 20}
    return small(keys | (settings or {})), path


def train_pictures(lab, settings=None):
    experiment, path = pictures_experiment(lab.root, settings)
    server = lab.serve(experiment)
    server.worker(benchmark_data=path)
    return server.finished()


def text_of(page):
    visible = re.sub(r"(?s)<(svg|style).*?</\1>|<[^>]*>", " ", page)
    return " ".join(html.unescape(visible).split())


@contextmanager
def monitored(lab, caplog, experiment, address="0"):
    """A coordinator with its live page. Yields it and the page's port."""
    plan = plan_server(experiment, lab.root / "run", lab.root / "run-secrets")
    with observed(plan, address, tensorboard=False) as plan:
        port = int(re.search(r"Watch the run at \S+:(\d+)/", caplog.text)[1])
        yield lab.serve(experiment, on_status=plan.on_status), port
