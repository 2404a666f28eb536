"""A position in torch's random streams, so that abandoned work leaves no trace in them."""

import torch


class RngState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        # During a capture the GPU's position is off limits, and nothing is abandoned.
        is_readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        self._gpu = torch.cuda.get_rng_state(device) if is_readable else None

    def rewind(self) -> None:
        torch.set_rng_state(self._host)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu, self._device)
