"""Keeps a folder to one coordinator. The lock ends with its process, even after a kill."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedmix_common.errors import ConflictError, StorageError


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", blocking=False, thread_local=False)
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
