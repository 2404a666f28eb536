"""Where a run's secrets are. People share run folders, so that is never inside one."""

import hashlib
from pathlib import Path

from fedmix_common.errors import InputError
from fedmix_common.storage import state_dir, write_atomically


def secrets_folder(run_folder: Path, chosen: Path | None = None) -> Path:
    """The folder chosen now, or else the one last chosen for this run, or else a default."""
    run_folder = run_folder.resolve()
    if chosen is not None:
        if chosen.resolve().is_relative_to(run_folder):
            raise InputError("--secrets must be outside the run folder, which people share.")
        return chosen
    pointer = _default(run_folder) / "location"
    return Path(pointer.read_text()) if pointer.exists() else _default(run_folder)


def remember(run_folder: Path, secrets: Path) -> None:
    pointer = _default(run_folder.resolve()) / "location"
    write_atomically(pointer, str(secrets.resolve()), secret=True)


def _default(run_folder: Path) -> Path:
    digest = hashlib.sha256(bytes(run_folder)).hexdigest()[:8]
    return state_dir() / "secrets" / f"{run_folder.name}-{digest}"
