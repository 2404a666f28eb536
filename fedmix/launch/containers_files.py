"""The files that are copied into a worker's container before it starts."""

import io
import tarfile
from pathlib import Path

from fedmix.launch.containers_plan import GIVEN, ContainersPlan
from fedmix_client.site.peers import read_peers
from fedmix_common.errors import InputError
from fedmix_common.storage import state_dir

Files = dict[Path, bytes]  # by where each goes


def given_files(plan: ContainersPlan) -> Files:
    files = {GIVEN / "invite.json": plan.worker.invite.read_bytes()}
    if peers := plan.worker.policy.peers:
        read_peers(Path(peers))  # so that a mistake shows here, and not in a container's log
        files[GIVEN / "peers"] = Path(peers).read_bytes()
    for role, file in plan.user_files.items():
        if not file.path.is_file():
            raise InputError(f"{file.path} does not exist.")
        files |= {GIVEN / role / name: source for name, source in file.sources.items()}
    return files


def site_state_files() -> Files:
    """What this user's sites have released outside containers. A coordinator's keys stay here."""
    state = state_dir()
    files = [*state.glob("site-secret"), *state.glob("peers"), *state.glob("ledger/*")]
    return {Path("/state/fedmix", file.relative_to(state)): file.read_bytes() for file in files}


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
                data = files[target]
                entry.size, entry.mode = len(data), 0o600
                tar.addfile(entry, io.BytesIO(data))
    return content.getvalue()
