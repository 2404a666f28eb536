"""Pinning a process to one device."""

import logging
import os
import re

import torch

from fedmix_common.cores import available_cores
from fedmix_common.errors import InputError
from fedmix_common.gpus import is_slice, listed_gpus, pinned_to, tried_gpus, try_gpus

log = logging.getLogger("fedmix")

_REMEDY = "Update the driver, or install a build of PyTorch that suits it and the card."


def usable_gpus(requested: str = "auto") -> list[str]:
    """The ids of the GPUs that `requested` allows and that work. With none, use the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", requested):
        raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {requested!r}.")
    if requested == "cpu":
        return []
    gpus = listed_gpus()
    index = int(requested.partition(":")[2] or 0)
    if requested != "auto" and index >= len(gpus):
        raise InputError(f"--device {requested} is not available: PyTorch sees {len(gpus)} GPUs.")
    if ":" in requested:
        gpus = [gpus[index]]
    # Asking for a GPU by name tries one again that failed before, since it may only have been full.
    known = {gpu: why for gpu, why in tried_gpus().items() if requested == "auto" or not why}
    found = try_gpus([gpu for gpu in gpus if gpu not in known])
    usable = [gpu for gpu in gpus if not (known | found)[gpu]]
    if problems := " ".join(
        f"GPU {gpu} cannot be used: {why}." for gpu, why in found.items() if why
    ):
        if not usable and requested != "auto":
            raise InputError(f"--device {requested} is not available. {problems} {_REMEDY}")
        log.warning("%s %s Using %s.", problems, _REMEDY, "the others" if usable else "the CPU")
    return usable


def count_gpus(requested: str = "auto") -> int:
    return len(usable_gpus(requested))


def count_slots(requested: str, gpus: int, cores_each: int) -> int:
    """How many processes to start: one a GPU, or as many as the cores can serve."""
    if requested == "cpu" or not gpus:
        return max(1, available_cores() // cores_each)
    return gpus


def open_device(requested: str, slot: int = 0, *, hide_others: bool = False) -> torch.device:
    """Pick a device. `slot` numbers a host's workers.

    A process of our own also hides the other GPUs, so nothing can touch them.
    """
    if not (gpus := usable_gpus(requested)):
        return torch.device("cpu")
    gpu = gpus[slot % len(gpus)]
    index = listed_gpus().index(gpu)
    if hide_others and not torch.cuda.is_initialized():
        os.environ.update(pinned_to(gpu))
        # Without NVML or AMD SMI, counting has started the driver, which then ignores the change.
        index = 0 if torch.cuda.device_count() == 1 else index
    if index and is_slice(gpu):
        raise InputError(f"A process sees only one MIG slice. Set CUDA_VISIBLE_DEVICES={gpu}.")
    return torch.device("cuda", index)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would wait for all the work that is queued before it."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"


def has_bf16_instructions() -> bool:
    """Other CPUs emulate bf16, which is slower than fp32."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def use_threads(count: int) -> None:
    """Set how many threads torch uses for work that the calling thread starts."""
    torch.get_num_threads()  # on first use a thread takes the count last set by any other
    torch.set_num_threads(count)
