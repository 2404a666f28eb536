"""A run's status, from its folder alone. Nothing here imports torch, so it is quick."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedmix_server.progress.status import RunStatus
from fedmix_server.storage.header import HEAD_FOLDER, RunHeader, read_experiment, read_header
from fedmix_server.storage.lock import is_held
from fedmix_server.storage.metrics import METRICS_FILE, MetricsLog

_FILE = ".status.json"


def write_status(folder: Path, status: RunStatus) -> None:
    """Not durably, and never fatally: the next checkpoint reports a full disk."""
    partial = folder / f"{_FILE}.partial"
    with suppress(OSError):
        partial.write_text(status.model_dump_json(), encoding="utf-8")
        partial.replace(folder / _FILE)


def remove_status(folder: Path) -> None:
    with suppress(OSError):
        (folder / _FILE).unlink()


def read_status(folder: Path) -> RunStatus:
    # A killed coordinator leaves its file behind, but not its lock. Look at the lock first, or a
    # run that finishes meanwhile would seem stopped.
    is_live = is_held(folder)
    header = read_header(folder, RunHeader)
    if is_live and is_held(folder / HEAD_FOLDER):
        return read_status(folder / HEAD_FOLDER).model_copy(update={"state": "running"})
    if header.state == "unfinished" and is_live:
        with suppress(OSError, ValidationError):
            status = RunStatus.model_validate_json((folder / _FILE).read_bytes())
            silence = max(0.0, time.time() - (folder / _FILE).stat().st_mtime)
            return status.model_copy(update={"silent_seconds": round(silence, 1)})
    stored = RunStatus(rounds=read_experiment(folder).rounds, error=header.error)
    state = {"unfinished": "running" if is_live else "stopped"}.get(header.state, header.state)
    return stored.model_copy(update={"state": state}).after(MetricsLog(folder / METRICS_FILE))
