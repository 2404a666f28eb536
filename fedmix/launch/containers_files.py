"""The files that are copied into a worker's container before it starts."""

import io
import tarfile
from pathlib import Path, PurePosixPath

from fedmix.launch.containers_plan import GIVEN, ContainersPlan
from fedmix_common.errors import InputError
from fedmix_common.storage import state_dir

Files = dict[PurePosixPath, Path]  # by where each goes


def given_files(plan: ContainersPlan) -> Files:
    """The invite, and a model's file with the Python files beside it, which it may import."""
    files = {GIVEN / "invite.json": plan.worker.invite}
    if model := plan.model_file:
        if not model.is_file():
            raise InputError(f"{model} does not exist.")
        files |= {GIVEN / file.name: file for file in model.parent.glob("*.py") if file.is_file()}
    return files


def site_state_files() -> Files:
    """What this user's sites have released outside containers. A coordinator's keys stay here."""
    state = state_dir()
    files = [*state.glob("site-secret"), *state.glob("ledger/*")]
    return {PurePosixPath("/state/fedmix", file.relative_to(state)): file for file in files}


def archive(files: Files, user: str) -> bytes:
    """A tar file to unpack at the root, whose contents only `user` can read."""
    uid, gid = map(int, user.split(":"))
    # Top-level folders are left to the engine, so that a volume's own mode is not replaced.
    folders = {folder for target in files for folder in target.parents[:-2]}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for target in sorted(folders | files.keys()):
            entry = tarfile.TarInfo(str(target.relative_to("/")))
            entry.uid, entry.gid = uid, gid
            if target in folders:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o700
                tar.addfile(entry)
            else:
                data = files[target].read_bytes()
                entry.size, entry.mode = len(data), 0o600
                tar.addfile(entry, io.BytesIO(data))
    return content.getvalue()
