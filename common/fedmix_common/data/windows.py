"""Text for next-character prediction: a record is a window of symbols and the one after it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fedmix_common.errors import InputError

SYMBOLS = "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
WINDOW = 80
_TO_TOKENS = bytes.maketrans(SYMBOLS.encode(), bytes(range(len(SYMBOLS))))
_LEAST_OVERLAP = 20  # shorter matches between two passages happen by chance


def tokens_of(text: str, where: str) -> np.ndarray:
    if unknown := set(text) - set(SYMBOLS):
        raise InputError(
            f"{where} holds {min(unknown)!r}, which is not among LEAF's {len(SYMBOLS)} symbols."
        )
    return np.frombuffer(text.encode().translate(_TO_TOKENS), np.uint8)


class Script:
    """One owner's text, put back together from windows that may come in any order."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._passages: list[list[str]] = []
        self._next_window = ""

    def add_text(self, text: str) -> None:
        if len(text) > WINDOW:
            self._passages.append([text])
            self._next_window = text[-WINDOW:]

    def add_window(self, window: object, symbol: object) -> None:
        if not (isinstance(window, str) and isinstance(symbol, str)) or (
            (len(window), len(symbol)) != (WINDOW, 1)
        ):
            raise InputError(
                f"{self._where} has x = {window!r:.100} and y = {symbol!r:.20}, but x must be "
                f"{WINDOW} characters and y the next one. Spaces count, so do not trim them."
            )
        if window != self._next_window:
            self._passages.append([window])
        self._passages[-1].append(symbol)
        self._next_window = window[1:] + symbol

    def assemble(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the ascending positions at which the given windows start."""
        parts: list[str] = []
        starts: list[int] = []
        length = 0
        for passage, overlap in _chained(["".join(passage) for passage in self._passages]):
            starts.extend(range(length - overlap, length - overlap + len(passage) - WINDOW))
            parts.append(passage[overlap:])
            length += len(passage) - overlap
        return tokens_of("".join(parts), self._where), np.array(starts, np.int64)


def _chained(passages: list[str]) -> Iterator[tuple[str, int]]:
    """The passages in the text's order, each with the length that it shares with the last."""
    by_opening = defaultdict(list)
    for index, passage in enumerate(passages):
        by_opening[passage[:_LEAST_OVERLAP]].append(index)
    following: dict[int, tuple[int, int]] = {}
    followers = set()
    for overlap in range(WINDOW, _LEAST_OVERLAP - 1, -1):
        for index in sorted(set(range(len(passages))) - following.keys()):
            ending = passages[index][-overlap:]
            for other in by_opening.get(ending[:_LEAST_OVERLAP], ()):
                if other not in followers and other != index and passages[other].startswith(ending):
                    following[index] = other, overlap
                    followers.add(other)
                    break
    done = set()
    # Followers come last: any that is still left then is part of a refrain, which has no head.
    for index in sorted(range(len(passages)), key=followers.__contains__):
        overlap = 0
        while index not in done:
            done.add(index)
            yield passages[index], overlap
            index, overlap = following.get(index, (index, 0))
