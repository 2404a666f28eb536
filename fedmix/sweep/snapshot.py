"""Copies of a run folder that can resume, even if taken while the run writes."""

import io
import shutil
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from fedmix_common.errors import StorageError
from fedmix_server.storage.header import EXPERIMENT_FILE


def take(folder: Path) -> bytes:
    """Raises FileNotFoundError if the run dropped a checkpoint meanwhile."""
    archive = io.BytesIO()
    # A run writes metrics, then the checkpoint, then its state. We read in the opposite order, so
    # no file is ahead of one that it depends on.
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as files:
        for pattern in ("run.json", "checkpoints/*", "**/*"):
            for path in folder.glob(pattern):
                name = path.relative_to(folder).as_posix()
                is_late = pattern == "**/*" and name.startswith(("run.json", "checkpoints/"))
                is_transient = path.name in (".lock", ".status.json") or path.suffix == ".partial"
                if path.is_file() and not is_late and not is_transient:
                    files.writestr(name, path.read_bytes())
    return archive.getvalue()


def has_checkpoint(snapshot: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(snapshot)) as files:
        return any(name.startswith("checkpoints/") for name in files.namelist())


def relocated(experiment: str, specs: Mapping[str, str]) -> str:
    """An experiment's TOML, with the `FILE.py:NAME` that its model and method have here."""
    tables = tomllib.loads(experiment)
    for role, spec in specs.items():
        tables[role]["name"] = spec
    return tomli_w.dumps(tables)


def restore(snapshot: bytes, folder: Path, specs: Mapping[str, str] | None = None) -> None:
    """Replace `folder` whole, since a mixture of two snapshots might not resume."""
    new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
    try:
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir(parents=True)
        with zipfile.ZipFile(io.BytesIO(snapshot)) as files:
            files.extractall(new)
        if specs and (stored := new / EXPERIMENT_FILE).exists():
            stored.write_text(relocated(stored.read_text("utf-8"), specs), "utf-8")
        try:
            if folder.exists():
                folder.rename(old)
        finally:  # even on Ctrl-C, a folder is left
            if not folder.exists():
                new.rename(folder)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror}.") from error
    shutil.rmtree(old, ignore_errors=True)
