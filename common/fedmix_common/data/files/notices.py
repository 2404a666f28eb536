"""What readers say about files, such as which label they chose. It is kept with the cache."""

import json
import logging
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from fedmix_common.data.cache import cached_arrays

log = logging.getLogger("fedmix")

_kept: ContextVar[list[tuple[str, int]]] = ContextVar("notices")


def notice(message: str, level: int = logging.WARNING) -> None:
    log.log(level, "%s", message)
    _kept.get([]).append((message, level))


def cached_with_notices(key: str, build: Callable[[Path], None]) -> Path:
    """As `cached_arrays`. The notices that `build` gave are given whenever its folder is used."""
    is_new = False

    def build_and_keep(folder: Path) -> None:
        nonlocal is_new
        is_new, token = True, _kept.set([])
        try:
            build(folder)
            (folder / "notices.json").write_text(json.dumps(_kept.get()))
        finally:
            _kept.reset(token)

    folder = cached_arrays(key, build_and_keep)
    if not is_new:
        for message, level in json.loads((folder / "notices.json").read_text()):
            notice(message, level)
    return folder
