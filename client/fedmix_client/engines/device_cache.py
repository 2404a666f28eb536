"""Clients' records, kept on a GPU between rounds for as long as there is room."""

import torch

from fedmix_common.data.records import Records, Subset

_ROWS_A_COPY = 4096


def room_on(device: torch.device) -> int:
    """Bytes for records. Most memory is left to the model, and to other workers on the card."""
    return torch.cuda.mem_get_info(device)[0] // 8 if device.type == "cuda" else 0


class DeviceCache:
    def __init__(self, device: torch.device, room: int) -> None:
        self._device, self._room = device, room
        self._kept: dict[str, tuple[Subset, Subset]] = {}

    def subset(self, client: str, subset: Subset) -> Subset:
        """The same records with their inputs on the device, or `subset` if they do not fit."""
        if client in self._kept:
            original, copy = self._kept[client]
            if original is subset:
                return copy
            self._room += self._kept.pop(client)[1].records.x.nbytes
        stored = subset.records.x
        size = len(subset) * stored.shape[1:].numel() * stored.element_size()
        if not 0 < size <= self._room:
            return subset
        # Only the client's rows: the set may hold many others, or be overlapping windows.
        x = torch.empty(len(subset), *stored.shape[1:], dtype=stored.dtype, device=self._device)
        for part, rows in zip(x.split(_ROWS_A_COPY), subset.rows.split(_ROWS_A_COPY), strict=True):
            part.copy_(stored[rows])
        copy = Subset(Records(x, subset.records.y[subset.rows]), torch.arange(len(subset)))
        self._kept[client], self._room = (subset, copy), self._room - size
        return copy
