"""Every random draw is a function of (seed, purpose, round, client)."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_global_generator = threading.RLock()


def derive_seed(seed: int, purpose: str, round_number: int = 0, client: str = "") -> int:
    digest = hashlib.sha256(f"{seed}/{purpose}/{round_number}/{client}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def random_for(
    seed: int, purpose: str, round_number: int = 0, client: str = ""
) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, round_number, client))


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator, which dropout and initialisers use, and restore it after.

    The lock keeps workers that share a process from drawing each other's numbers.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _global_generator, torch.random.fork_rng(gpus, device_type="cuda"):
        seed_torch(seed, device)
        yield


def seed_torch(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
