"""Which GPUs there are, and which of them work. Kernels are tried in other processes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

_TRIAL = """
try:
    import torch
    ones = torch.ones(1, 1, 2, 2, device="cuda")
    torch.conv2d(ones, ones).item()
except Exception as error:
    print(error)
    raise
"""
_TRIAL_SECONDS = 300
_TRIED = "FEDMIX_TRIED_GPUS"  # in the environment, so that the processes we start try none again


def listed_gpus() -> list[str]:
    """The ids of the GPUs that this process may use, in PyTorch's order. They need not work."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that nvidia-smi shows
    visible = next(filter(None, map(os.environ.get, _variables())), "")
    ids = [each.strip() for each in visible.split(",") if each.strip()]
    if ids and is_slice(ids[0]):
        return ids  # to count them PyTorch would start CUDA, which shows only the first
    count = torch.cuda.device_count()
    return ids[:count] or [str(index) for index in range(count)]


def is_slice(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def pinned_to(gpu: str) -> dict[str, str]:
    """The variables that hide every other GPU from a process."""
    return dict.fromkeys(_variables(), gpu)


def tried_gpus() -> dict[str, str]:
    """Why each GPU that has been tried cannot be used. It is empty for one that works."""
    return dict(json.loads(os.environ.get(_TRIED, "{}")))


def try_gpus(gpus: list[str]) -> dict[str, str]:
    """Run a kernel on each, since a driver also lists cards that this PyTorch cannot use."""
    if not gpus:
        return {}
    with ThreadPoolExecutor(len(gpus)) as threads:
        problems = dict(zip(gpus, threads.map(_problem_with, gpus), strict=True))
    os.environ[_TRIED] = json.dumps(tried_gpus() | problems)
    return problems


def _variables() -> list[str]:
    """The first that is set wins. Both count within ROCR_VISIBLE_DEVICES, which we leave alone."""
    rocm = ["HIP_VISIBLE_DEVICES"] if torch.version.hip else []
    return [*rocm, "CUDA_VISIBLE_DEVICES"]


def _problem_with(gpu: str) -> str:
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            env=os.environ | pinned_to(gpu),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"a trial kernel did not end in {_TRIAL_SECONDS} s"
    if not trial.returncode:
        return ""
    cause = trial.stdout.strip().partition("\n")[0].rstrip(".")
    return cause or f"a trial kernel crashed with exit code {trial.returncode}"
