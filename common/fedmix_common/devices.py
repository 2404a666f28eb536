"""Pinning a process to one device."""

import os
import re

import torch

from fedmix_common.cores import available_cores
from fedmix_common.errors import InputError


def choose_gpu(requested: str, slot: int, gpus: int) -> int | None:
    """The index among the visible GPUs, or None for the CPU. `slot` numbers a host's workers."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", requested):
        raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {requested!r}.")
    if requested == "cpu" or (requested == "auto" and not gpus):
        return None
    index = int(requested.partition(":")[2] or slot % max(gpus, 1))
    if index >= gpus:
        raise InputError(f"--device {requested} is not available: PyTorch sees {gpus} GPUs.")
    return index


def gpu_id(index: int, visible: str | None) -> str:
    """How CUDA_VISIBLE_DEVICES names the GPU, given the value that this process inherited."""
    return visible.split(",")[index].strip() if visible else str(index)


def count_slots(requested: str, gpus: int, cores_each: int) -> int:
    """How many processes to start: one a GPU, or as many as the cores can serve."""
    if choose_gpu(requested, 0, gpus) is None:
        return max(1, available_cores() // cores_each)
    return 1 if ":" in requested else gpus


def count_gpus(requested: str = "auto") -> int:
    if requested == "cpu":
        return 0
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that nvidia-smi shows
    return torch.cuda.device_count()  # asks the driver without starting CUDA


def open_device(requested: str, slot: int = 0, *, hide_others: bool = False) -> torch.device:
    """Pick a device. A process of our own also hides the other GPUs, so nothing can touch them."""
    index = choose_gpu(requested, slot, count_gpus(requested))
    if index is None:
        return torch.device("cpu")
    if hide_others and not torch.cuda.is_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id(index, os.environ.get("CUDA_VISIBLE_DEVICES"))
        index = 0
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # repeatable matrix products
    torch.backends.cudnn.deterministic = True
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


def use_threads(count: int) -> None:
    """Set how many threads torch uses for work that the calling thread starts."""
    torch.get_num_threads()  # on first use a thread takes the count last set by any other
    torch.set_num_threads(count)
