"""A step as a CUDA graph, which launches all of its kernels in one call."""

import gc
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedmix_client.engines.replay.screening import Unrepeatable

_WAIT = "called a synchronizing CUDA operation"  # torch's warning


class Graphs:
    """Captures on the current stream, which must be the same each time and not the default one."""

    def __init__(self) -> None:
        # Freeing a graph frees its stream's cuBLAS workspace, which the stream's other graphs use.
        self._kept: list[torch.cuda.CUDAGraph] = []
        self._pool = torch.cuda.graph_pool_handle()  # they take turns, so they can share memory

    def capture(self, step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
        """Each replay draws from the generator's seed and position then, as `step` would.

        It returns the same tensor every time, with new values.
        """
        _warm_up(step)
        try:
            graph, result = self._captured(step)
        except Exception:
            # Until some capture ends well, the generator may refuse to draw outside one.
            self._pool = torch.cuda.graph_pool_handle()
            self._captured(lambda: torch.zeros(1, device=device))
            raise

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _captured(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """`torch.cuda.graph` would wait for every stream, and empty the allocator's cache."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self._kept.append(graph)
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        gc.disable()  # an older graph must not be freed during a capture
        try:
            loss = step()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        finally:
            if was_collecting:
                gc.enable()
        graph.capture_end()
        return graph, loss


def _warm_up(step: Callable[[], Tensor]) -> None:
    """Lets libraries set up, and refuses a wait for the host, which would spoil a capture.

    The debug mode is the whole process's. As "error" it would also raise in a coordinator's thread.
    """
    step()
    mode, thread, waits = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []
    show = warnings.showwarning

    def note(message: Warning | str, *details: Any, **named: Any) -> None:
        if _WAIT in str(message):
            waits.append(threading.get_ident())
        else:
            show(message, *details, **named)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", _WAIT)
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if thread in waits:
        raise Unrepeatable("the step waits for the GPU")
