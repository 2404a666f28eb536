"""What needs a Unix system. A site, and using a trained model, do not."""

from importlib.util import find_spec

from fedmix_common.errors import InputError


def require_unix(what: str) -> None:
    if find_spec("fcntl") is None:
        raise InputError(
            f"{what} needs Linux or macOS. On Windows, run it in WSL (`wsl --install`). "
            "`client`, `inspect`, `evaluate` and `predict` work without it."
        )
