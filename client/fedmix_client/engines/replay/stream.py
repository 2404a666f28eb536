"""A queue of kernels with random draws of its own, so that clients can train side by side."""

import torch


class Stream:
    """Inside `with`, torch queues its work here and draws from here. A CPU has only the draws."""

    def __init__(self, device: torch.device) -> None:
        self._queue = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._queue:
            self._generator = torch.cuda.default_generators[self._queue.device.index]
            # A CUDA graph stays tied to the state that was current when it was captured.
            self._state = self._generator.clone_state()
        else:
            self._host_state = torch.get_rng_state()

    def __enter__(self) -> None:
        if self._queue:
            self._outer_queue = torch.cuda.current_stream(self._queue.device)
            self._outer_state = self._generator.graphsafe_get_state()
            torch.cuda.set_stream(self._queue)
            self._generator.graphsafe_set_state(self._state)
        else:
            torch.set_rng_state(self._host_state)

    def __exit__(self, *_error: object) -> None:
        if self._queue:
            torch.cuda.set_stream(self._outer_queue)
            self._generator.graphsafe_set_state(self._outer_state)
        else:
            self._host_state = torch.get_rng_state()

    def follow(self) -> None:
        """Hold later work back until the device's usual queue has done what it has now."""
        if self._queue:
            self._queue.wait_stream(torch.cuda.default_stream(self._queue.device))

    def is_busy(self) -> bool:
        return bool(self._queue and not self._queue.query())

    def drain(self) -> None:
        if self._queue:
            self._queue.synchronize()
