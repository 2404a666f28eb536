"""A user's model or method, packed for a machine that does not share our files."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class UserFile:
    path: Path
    name: str  # of the factory or the class
    sources: dict[str, bytes]  # the file and the Python files beside it, which it may import

    def spec_in(self, folder: Path) -> str:
        return f"{folder / self.path.name}:{self.name}"

    def unpack(self, folder: Path) -> str:
        """Returns its `FILE.py:NAME` on this machine."""
        # Files at the same path are better than a copy, since their package is around them.
        here = _sources_in(self.path.parent)
        is_stale = any(here.get(name, source) != source for name, source in self.sources.items())
        if self.path.name in here and not is_stale:
            return self.spec_in(self.path.parent)
        folder.mkdir()
        for name, source in self.sources.items():
            (folder / name).write_bytes(source)
        return self.spec_in(folder)


UserFiles = dict[str, UserFile]  # under "model" and "method"


def pack_user_files(model: object, method: object) -> UserFiles:
    """Those of the two that are named as `FILE.py:NAME`."""
    packed = {}
    for role, spec in {"model": model, "method": method}.items():
        file, _, name = str(spec).rpartition(":")
        if file.endswith(".py"):
            path = Path(file).expanduser().resolve()
            packed[role] = UserFile(path, name, _sources_in(path.parent))
    return packed


def unpack_user_files(files: UserFiles, folder: Path) -> dict[str, str]:
    return {role: file.unpack(folder / role) for role, file in files.items()}


def _sources_in(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*.py") if file.is_file()}
