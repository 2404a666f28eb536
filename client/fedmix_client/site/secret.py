"""The site's own randomness, which the coordinator can neither choose nor predict."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from fedmix_common.errors import StorageError
from fedmix_common.storage import state_dir, write_atomically

_SECRET_BYTES = 32


@contextmanager
def locked_state(name: str) -> Iterator[None]:
    """Keep other processes away from one part of the state directory."""
    try:
        state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(state_dir() / f"{name}.lock"):
            yield
    except OSError as error:
        raise StorageError(
            f"Cannot use {error.filename or state_dir()}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder that this site keeps."
        ) from error


def site_secret() -> bytes:
    path = state_dir() / "site-secret"
    with locked_state("site-secret"):
        if not path.exists():
            write_atomically(path, secrets.token_bytes(_SECRET_BYTES), secret=True)
        secret = path.read_bytes()
    if len(secret) != _SECRET_BYTES:
        raise StorageError(f"{path} is damaged. Restore it from a backup.")
    return secret
