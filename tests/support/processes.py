"""The real command, in real processes."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.federation import SMALL


def settings_of(values):
    return [f"--set={key}={value}" for key, value in values.items()]


SMALL_RUN = settings_of(SMALL)


def command(*words):
    return [sys.executable, "-m", "fedmix", *map(str, words)]


def fedmix(*words, **options):
    return subprocess.run(command(*words), capture_output=True, text=True, **options)


def children_of(pid):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, path.read_text().split())
    return children


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
