"""Checked downloads from the Hugging Face hub, or from the mirror that HF_ENDPOINT names."""

import errno
import hashlib
import logging
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fedmix_common.errors import InputError, StorageError, UnreachableError
from fedmix_common.storage import cache_dir

log = logging.getLogger("fedmix")

_ATTEMPTS = 2  # at a file that arrives corrupt
_PAUSES = (1, 2, 4, 8, 16)  # seconds, before asking a busy or silent hub again


@dataclass(frozen=True)
class HubFiles:
    repository: str
    revision: str
    names: tuple[str, ...]


def download(files: HubFiles) -> Path:
    """A folder that holds the files. A file gets its name there only once it is checked."""
    folder = cache_dir() / "downloads-v1" / files.repository / files.revision
    if all((folder / name).exists() for name in files.names):
        return folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for name in files.names:
                if not (folder / name).exists():
                    _fetch_checked(files, name, folder)
    except OSError as error:
        raise StorageError(f"Cannot store a download in {folder}: {error}.") from error
    return folder


def _fetch_checked(files: HubFiles, name: str, folder: Path) -> None:
    log.info("Downloading %s from %s", name, files.repository)
    staging = folder / ".partial"
    for _ in range(_ATTEMPTS):
        checksum = _fetch_patiently(files, name, staging)
        intact = _matches(staging / name, checksum)
        if intact:
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).rename(folder / name)
        shutil.rmtree(staging)
        if intact:
            return
    raise InputError(_advice(files, name, "what arrived does not match the published checksum"))


def _fetch_patiently(files: HubFiles, name: str, staging: Path) -> str:
    """The library repeats only some of its requests, and only after some errors."""
    for seconds in _PAUSES:
        try:
            return _fetch(files, name, staging)
        except UnreachableError:
            log.info("The hub is busy or out of reach. Trying again in %d s.", seconds)
            time.sleep(seconds)
    return _fetch(files, name, staging)


def _fetch(files: HubFiles, name: str, staging: Path) -> str:
    """Download one file, and return the checksum that the hub publishes for it."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the library reads it on import
    from huggingface_hub import HfApi, hf_hub_url

    hub = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=False)  # public sets need no token
    source, revision = (files.repository, name), files.revision
    try:
        url = hf_hub_url(*source, repo_type="dataset", revision=revision, endpoint=hub.endpoint)
        checksum = hub.get_hf_file_metadata(url=url).etag
        hub.hf_hub_download(*source, repo_type="dataset", revision=revision, local_dir=staging)
    except Exception as error:  # the types differ with the library's version and its transport
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        kind = InputError if _is_final(error) else UnreachableError
        raise kind(_advice(files, name, str(error).strip() or type(error).__name__)) from error
    return checksum or ""


def _is_final(error: Exception) -> bool:
    """Whether a later attempt would fail too. A scheduler tells that from the exit code."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, OfflineModeIsEnabled)


def _matches(file: Path, checksum: str) -> bool:
    """The hub names a large file by its SHA-256, and a small one by its git object id."""
    git_header = b"blob %d\0" % file.stat().st_size
    hashed = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(git_header)
    with file.open("r+b") as stream:  # Windows syncs only a file that is open for writing
        os.fsync(stream.fileno())
        return hashlib.file_digest(stream, lambda: hashed).hexdigest() == checksum


def _advice(files: HubFiles, name: str, cause: str) -> str:
    return (
        f"Cannot download {name} of {files.repository}: {cause.splitlines()[0].rstrip('.')}. "
        "Try again, or give a local copy as data.path (to a worker, as --benchmark-data)."
    )
