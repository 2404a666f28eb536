"""Adding masks and uploads to words."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from fedmix_common.tensors.flat import FlatTensors, Spec

_BLOCK_BYTES = 2**17  # all masks are applied to one block while it is in the CPU's cache
_ZEROS = memoryview(bytes(_BLOCK_BYTES))
_CIPHER_BLOCK = 16


def keystream(key: bytes, counter: bytes = bytes(_CIPHER_BLOCK)) -> CipherContext:
    """No key is used twice, so every mask can start from the same counter."""
    return Cipher(algorithms.AES256(key), modes.CTR(counter)).encryptor()


def apply_masks(words: FlatTensors, masks: Iterable[tuple[bytes, int]]) -> None:
    """Add or subtract each key's mask, by its sign."""
    streams = [(keystream(key), sign) for key, sign in masks]
    room = np.empty(_BLOCK_BYTES + _CIPHER_BLOCK, np.uint8)
    for spec, block in _blocks(words):
        zeros, mask = _ZEROS[: block.nbytes], room[: block.nbytes].view(spec.dtype)
        for stream, sign in streams:
            stream.update_into(zeros, room.data)
            _add(spec, block, mask, sign)


def add_words(total: FlatTensors, words: FlatTensors) -> None:
    for (spec, block), (_, other) in zip(_blocks(total), _blocks(words), strict=True):
        _add(spec, block, other, 1)


def _blocks(words: FlatTensors) -> Iterator[tuple[Spec, NDArray[Any]]]:
    rest = words.buffer
    for spec in words.layout:
        run, rest = rest[: spec.nbytes], rest[spec.nbytes :]
        for start in range(0, len(run), _BLOCK_BYTES):
            yield spec, run[start : start + _BLOCK_BYTES].view(spec.dtype)


def _add(spec: Spec, block: NDArray[Any], other: NDArray[Any], sign: int) -> None:
    if spec.name == "long":  # as one number: whatever a mask carries into the next word cancels too
        total = int.from_bytes(block.data, "little") + sign * int.from_bytes(other.data, "little")
        content = total.to_bytes(block.nbytes + 1, "little", signed=True)[:-1]
        block[:] = np.frombuffer(content, block.dtype)
    else:
        (np.add if sign > 0 else np.subtract)(block, other, block)
