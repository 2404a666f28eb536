"""A partition as JSON: each client's indices into the data's own order.

An experiment holds a compressed copy and not the path, so that no other machine needs the file.
"""

import base64
import hashlib
import json
import zlib
from collections import Counter
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

from fedmix_common import limits
from fedmix_common.errors import InputError

LONGEST_CLIENT_NAME = 64
_PACKED_BYTES = limits.MESSAGE_BYTES - 2**18  # the rest of the experiment shares its message
_JSON_BYTES = 2**27

Indices = dict[str, list[int]]


def pack_file(file: Path) -> tuple[str, int]:
    """The copy, as `NAME@HASH:DATA`, and the number of clients."""
    try:
        with file.open("rb") as stream:
            return _pack(stream.read(_JSON_BYTES + 1), file.name)
    except OSError as error:
        raise InputError(f"Cannot read partition.file {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"partition.file {file} is not usable: {error}.") from None


def label_of(packed: str) -> str:
    """The file's name and a hash of its indices."""
    return packed.rpartition(":")[0]


def unpack(packed: str) -> Indices:
    try:
        content = base64.b64decode(packed.rpartition(":")[2])
        steps = json.loads(zlib.decompressobj().decompress(content, _JSON_BYTES))
        return _checked({name: list(accumulate(part)) for name, part in steps.items()})
    except (ValueError, TypeError, AttributeError, RecursionError, zlib.error):
        raise InputError("partition.indices is damaged. Set partition.file instead.") from None


@lru_cache(maxsize=4)  # each cell of a sweep reads the file
def _pack(content: bytes, file_name: str) -> tuple[str, int]:
    if len(content) > _JSON_BYTES:
        raise ValueError(f"it is larger than {_JSON_BYTES // 2**20} MiB")
    try:
        clients = _checked(json.loads(content, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    # The steps between sorted indices are small numbers, which compress well.
    steps = {
        name: [after - before for before, after in pairwise([0, *sorted(part)])]
        for name, part in clients.items()
    }
    text = json.dumps(steps, separators=(",", ":")).encode()
    data = base64.b64encode(zlib.compress(text)).decode()
    if len(data) > _PACKED_BYTES:
        raise ValueError(f"it compresses to more than {_PACKED_BYTES:,} bytes. List fewer records")
    return f"{file_name}@{hashlib.sha256(text).hexdigest()[:16]}:{data}", len(clients)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"it names the client {name!r:.70} twice")
    return dict(pairs)


def _checked(clients: Any) -> Indices:
    if isinstance(clients, list):
        clients = {f"client-{index}": part for index, part in enumerate(clients)}
    if not isinstance(clients, dict) or not clients:
        raise ValueError('it must look like {"a": [0, 5], "b": [1, 2]} or [[0, 5], [1, 2]]')
    for name, part in clients.items():
        if not (name.isprintable() and 0 < len(name) <= LONGEST_CLIENT_NAME):
            raise ValueError(
                f"a client's name has 1 to {LONGEST_CLIENT_NAME} printable characters, "
                f"unlike {name!r:.70}"
            )
        if not isinstance(part, list) or not part:
            raise ValueError(f"{name!r} needs a list of at least one index, not {part!r:.40}")
        for index in part:
            if type(index) is not int or not 0 <= index < 2**63:
                raise ValueError(f"{name!r} has {index!r:.40}, but indices are integers from 0")
    [(index, count)] = Counter(chain(*clients.values())).most_common(1)
    if count > 1:
        holders = " and ".join([repr(name) for name in clients if index in clients[name]][:2])
        raise ValueError(f"index {index} comes {count} times, in {holders}. List each record once")
    return dict(clients)
