"""Copies of a run folder that can resume, even if taken while the run writes."""

import io
import shutil
import zipfile
from pathlib import Path

from fedmix_common.errors import StorageError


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


def restore(snapshot: bytes, folder: Path) -> None:
    """Replace `folder` whole, since a mixture of two snapshots might not resume."""
    new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
    try:
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir(parents=True)
        with zipfile.ZipFile(io.BytesIO(snapshot)) as files:
            files.extractall(new)
        try:
            if folder.exists():
                folder.rename(old)
        finally:  # even on Ctrl-C, a folder is left
            if not folder.exists():
                new.rename(folder)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror}.") from error
    shutil.rmtree(old, ignore_errors=True)
