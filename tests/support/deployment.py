"""Shared by the tests that run fedmix's real commands."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FEDMIX = [sys.executable, "-m", "fedmix"]
SITE_CLASSES = {"north": (0, 1, 2, 3, 4), "east": (3, 4, 5, 6, 7), "south": (6, 7, 8, 9, 0)}
# A user's method whose loss is its option, so that the metrics show whether it was used.
METHOD = """
import fedmix
from torch.nn.functional import cross_entropy

class Mine(fedmix.Method):
    def __init__(self, tau=0.5):
        self.tau = tau

    def loss(self, model, x, y, client):
        loss = cross_entropy(model(x), y)
        return loss - loss.detach() + self.tau
"""


def need(is_met, what):
    """Skip on a developer's machine. In CI a skip would hide a test that never runs."""
    if not is_met:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def need_programs(*names):
    for name in names:
        need(shutil.which(name), f"{name} on PATH")


def run(*words, check=True, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{words}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done


@contextmanager
def started(*words, **options):
    process = subprocess.Popen([*map(str, words)], **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_until(condition, what, seconds=180):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.3)
    return result


@contextmanager
def network_namespace():
    """Yields the pid of a process that holds a new namespace with nothing but loopback.

    It has no name, so it leaves nothing behind however the test ends.
    """
    need(os.geteuid() == 0, "root")
    need_programs("ip", "unshare", "nsenter")
    holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        yield process.pid


def inside(namespace):
    return ["nsenter", f"--net=/proc/{namespace}/ns/net"]


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def workers_in(metrics):
    return {worker for line in metrics for worker in line["workers"]}


def write_digit_tables(folder):
    """`NAME.csv` for each site, which holds half of the classes, and `test.csv` with all.

    No record is in two files. One site has its columns in reverse.
    """
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    rows = {name: [] for name in ("test", *SITE_CLASSES)}
    for index, (pixels, digit) in enumerate(zip(x.astype(int).tolist(), y, strict=True)):
        owners = [name for name, classes in SITE_CLASSES.items() if digit in classes]
        owner = "test" if index % 5 == 0 else owners[index // 5 % len(owners)]
        rows[owner].append([*pixels, f"digit {digit}"])
    header = [*(f"pixel_{index}" for index in range(x.shape[1])), "label"]
    folder.mkdir(exist_ok=True)
    for name, table in rows.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            step = -1 if name == "east" else 1
            csv.writer(file).writerows(row[::step] for row in [header, *table])
    return {name: folder / f"{name}.csv" for name in rows}
