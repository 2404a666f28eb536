"""What a method keeps for a site between rounds. It never leaves the site."""

import hashlib
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save

from fedmix_common.errors import StorageError
from fedmix_common.methods.context import Tensors
from fedmix_common.storage import state_dir, write_atomically

_KEPT = 5  # rounds; a coordinator that resumes repeats up to three


class StateStore:
    def __init__(self, run: str, site: str) -> None:
        name = hashlib.sha256(repr((run, site)).encode()).hexdigest()[
            :24
        ]  # both are a peer's words
        self._folder = state_dir() / "runs" / name

    def load(self, last_round: int) -> Tensors:
        """As it was after that round."""
        files = self._files()
        earlier = [number for number in files if number <= last_round]
        try:
            if not earlier and (self._folder / "pruned").exists():
                raise OSError(f"round {last_round} is no longer kept")
            return load(files[max(earlier)].read_bytes()) if earlier else {}
        except (OSError, SafetensorError) as error:
            raise StorageError(
                f"Cannot read this site's state in {self._folder}: {error}."
            ) from None

    def save(self, round_number: int, state: Tensors) -> None:
        if not state and not self._folder.exists():
            return
        write_atomically(self._folder / f"{round_number}.safetensors", save(state), secret=True)
        files = self._files()
        outdated = sorted(number for number in files if number <= round_number)[:-_KEPT]
        if outdated:
            (self._folder / "pruned").touch()
        for number in files:
            if number in outdated or number > round_number:
                files[number].unlink()

    def _files(self) -> dict[int, Path]:
        return {int(file.stem): file for file in self._folder.glob("[0-9]*.safetensors")}
