"""Keeps a folder to one coordinator. The lock ends with its process, even after a kill."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedmix_common.errors import ConflictError, StorageError
from fedmix_common.systems import require_unix

_FILE = ".lock"
_PATIENCE = 0.2  # seconds, since `is_held` takes the lock for an instant


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    require_unix("A coordinator")
    lock = FileLock(folder / _FILE, timeout=_PATIENCE, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise ConflictError(f"Another coordinator is using {folder}.") from None
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    """Unlike filelock, this writes nothing, so it works on a folder that may only be read."""
    import fcntl  # here, so that Windows can open a run folder for its model

    try:
        with (folder / _FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
