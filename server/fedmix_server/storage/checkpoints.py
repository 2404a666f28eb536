"""Checkpoints: safetensors files named by their round and the checksum of their bytes."""

import logging
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote, unquote

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from fedmix_common.storage import write_atomically
from fedmix_common.tensors.codec import join_groups, pack, split_groups, unpack
from fedmix_common.updates.state import Best, GlobalState

log = logging.getLogger("fedmix")
_NAME = re.compile(r"round-(\d+)-([0-9a-f]{8})\.safetensors")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, state: GlobalState) -> None:
        groups = {
            "weights": unpack(state.weights),
            "velocity": state.velocity,
            "average": unpack(state.average) if state.average else {},
            "squares": state.squares,
            "server": state.server,
            **{f"client {quote(name, safe='')}": kept for name, kept in state.clients.items()},
        }
        if best := state.best:
            figures = torch.tensor([best.round, best.loss, best.records], dtype=torch.float64)
            groups |= {"best": unpack(best.weights), "best figures": {"": figures}}
        content = _serialised(join_groups(groups))
        name = f"round-{state.round:06}-{zlib.crc32(content):08x}.safetensors"
        write_atomically(self._folder / name, content)

    def newest(self) -> GlobalState | None:
        """The newest checkpoint that is whole."""
        for round_number, checksum, path in sorted(self._files(), reverse=True):
            content = path.read_bytes()
            if zlib.crc32(content) == checksum:
                return _state(round_number, safetensors.torch.load(content))
            log.warning("The checkpoint %s is damaged, so an older one is used.", path)
        return None

    def rounds(self) -> list[int]:
        return sorted(round_number for round_number, _, _ in self._files())

    def keep_only(self, rounds: Collection[int]) -> None:
        for round_number, _, path in self._files():
            if round_number not in rounds:
                path.unlink()

    def _files(self) -> list[tuple[int, int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("round-*"))
        return [(int(match[1]), int(match[2], 16), path) for match, path in matches if match]


def _serialised(tensors: dict[str, Tensor]) -> bytes:
    """safetensors' writer for torch leaves a cycle of ctypes pointers behind for each tensor."""
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors.values()):  # numpy has none
        return safetensors.torch.save(tensors)
    arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    return safetensors.numpy.save(arrays)


def _state(round_number: int, tensors: dict[str, Tensor]) -> GlobalState:
    groups = split_groups(tensors)
    weights = pack(groups["weights"])
    for client, control in groups["controls"].items():  # format 1 had SCAFFOLD's flat
        parts = control.split([spec.values for spec in weights.layout])
        for spec, part in zip(weights.layout, parts, strict=True):
            groups["server"][f"control/{client}/{spec.name}"] = part.view(spec.shape)
    best = None
    if groups["best figures"]:
        number, loss, records = groups["best figures"][""].tolist()
        best = Best(int(number), loss, int(records), pack(groups["best"]))
    return GlobalState(
        round_number,
        weights,
        groups["velocity"],
        pack(groups["average"]) if groups["average"] else None,
        groups["squares"],
        groups["server"],
        {unquote(name[7:]): kept for name, kept in groups.items() if name.startswith("client ")},
        best,
    )
