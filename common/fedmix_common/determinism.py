"""Making a GPU give the same bits each time."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic
from torch.nn.attention import SDPBackend, sdpa_kernel

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_settings = threading.RLock()  # they are the whole process's, which may hold several workers


@contextmanager
def repeatable(device: torch.device, is_builtin: bool) -> Iterator[None]:
    """Choose deterministic kernels, then give the process its own settings back.

    Built-in models repeat with cuDNN's flags alone, so they are spared the slower kernels.
    """
    if device.type != "cuda":
        yield
        return
    with _settings, ExitStack() as undo:

        def change(owner: object, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        change(torch.backends.cudnn, "deterministic", True)
        change(torch.backends.cudnn, "benchmark", False)
        if _WORKSPACE not in os.environ:
            os.environ[_WORKSPACE] = ":4096:8"
            undo.callback(os.environ.pop, _WORKSPACE)
        if not is_builtin and not torch.are_deterministic_algorithms_enabled():
            # A layer with no such kernel only warns. So would fused attention, so it is left out.
            undo.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
        yield
