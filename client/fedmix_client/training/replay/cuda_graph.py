"""A step as a CUDA graph, which launches all of its kernels in one call."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Each replay draws from the generator's seed and position at that time, as `step` would."""
    side = torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    graph = torch.cuda.CUDAGraph()
    try:
        # Our own `stream` puts the usual stream back, which `graph` does not when it fails.
        with torch.cuda.device(device), torch.cuda.stream(side):
            _warm_up(step)
            try:
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    loss = step()
            except RuntimeError:
                # Until some capture ends well, the generator may refuse to draw outside one.
                with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
                    torch.zeros(1, device=device)
                raise
    finally:
        torch.cuda.current_stream(device).wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return loss.clone()  # the next replay writes over it

    return replay


def _warm_up(step: Callable[[], Tensor]) -> None:
    """Lets libraries set up. A wait for the host, which would spoil a capture, raises here."""
    step()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
