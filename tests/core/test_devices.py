"""There is no GPU here: the driver's count is made up, and so is the trial where one must pass."""

import os
import subprocess

import pytest
import torch

import fedmix
from fedmix.launch.local import LocalWorkers
from fedmix_client import runner
from fedmix_client.plan import WorkerPlan
from fedmix_common import gpus
from fedmix_common.cores import available_cores
from fedmix_common.determinism import repeatable
from fedmix_common.devices import count_gpus, open_device, usable_gpus
from fedmix_common.errors import InputError

GPU = torch.device("cuda", 0)
TRIAL = """
import os
if os.environ["CUDA_VISIBLE_DEVICES"] in os.environ["BROKEN"].split(","):
    print("no kernel image is available.\\nMore advice.")
    raise SystemExit(1)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    kept = {k: v for k, v in os.environ.items() if not k.endswith(("_DEVICES", "_GPUS"))}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


@pytest.fixture
def machine(monkeypatch):
    def machine(count, broken="", **variables):
        def device_count():
            visible = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
            return len(visible.split(",")) if visible else count

        os.environ.update(variables, BROKEN=broken)
        monkeypatch.setattr(torch.cuda, "device_count", device_count)
        monkeypatch.setattr(gpus, "_TRIAL", TRIAL)

    return machine


def test_auto_spreads_a_hosts_workers_over_the_gpus_that_work(machine, caplog):
    machine(4, broken="1")
    assert [open_device("auto", slot).index for slot in range(5)] == [0, 2, 3, 0, 2]
    assert (count_gpus("auto"), count_gpus("cuda:2"), count_gpus("cpu")) == (3, 1, 0)
    assert open_device("cuda:2", 1).index == 2
    (warning,) = caplog.messages
    assert warning.startswith("GPU 1 cannot be used: no kernel image is available. Update")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA fails")
def test_a_run_says_why_a_listed_gpu_fails_and_uses_the_cpu(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    experiment = fedmix.Experiment(rounds=1, clients_per_round=2)
    result = fedmix.run(experiment, out=tmp_path, workers=1)
    assert (result.folder / "model.safetensors").exists()
    (warning,) = (text for text in caplog.messages if "GPU 0 cannot be used" in text)
    assert "NVIDIA driver" in warning or "not compiled with CUDA" in warning
    assert warning.endswith("Using the CPU.")


@pytest.mark.parametrize(
    ("requested", "count", "cause"),
    [
        ("cuda", 0, "sees 0 GPUs"),
        ("cuda:2", 2, "sees 2 GPUs"),
        ("gpu", 2, "takes auto"),
        ("cuda", 1, "no kernel image"),
        ("cuda:0", 2, "no kernel image"),
    ],
)
def test_a_device_that_is_absent_or_broken_is_refused(machine, requested, count, cause):
    machine(count, broken="0")
    with pytest.raises(InputError, match=f"--device .*{cause}"):
        open_device(requested)


def test_a_gpu_that_failed_is_tried_again_when_it_is_asked_for(machine):
    machine(1, broken="0")
    assert usable_gpus("auto") == []
    machine(1)
    assert usable_gpus("cuda") == ["0"]


def test_a_trial_that_crashes_is_a_reason_too(machine, monkeypatch):
    machine(1)
    monkeypatch.setattr(gpus, "_TRIAL", "import os; os._exit(3)")
    with pytest.raises(InputError, match="crashed with exit code 3"):
        usable_gpus("cuda")


def test_no_trial_runs_without_a_gpu_or_for_one_that_was_tried(machine, monkeypatch):
    machine(2)
    count_gpus()
    monkeypatch.delattr(subprocess, "run")
    assert open_device("cuda", 1, hide_others=True) == GPU
    del os.environ["CUDA_VISIBLE_DEVICES"], os.environ["FEDMIX_TRIED_GPUS"]
    machine(0)
    assert open_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("rocm", "inherited", "pinned"),
    [
        (None, {}, {"CUDA": "1"}),
        (None, {"CUDA": "4, GPU-ab"}, {"CUDA": "GPU-ab"}),
        (None, {"CUDA": "MIG-a,MIG-b"}, {"CUDA": "MIG-b"}),
        ("7.0", {"HIP": "2,3", "CUDA": "0,1"}, {"HIP": "3", "CUDA": "3"}),
        ("7.0", {"CUDA": "2,3"}, {"HIP": "3", "CUDA": "3"}),
        ("7.0", {"ROCR": "6,7"}, {"ROCR": "6,7", "HIP": "1", "CUDA": "1"}),
    ],
)
def test_the_second_worker_pins_the_second_gpu(machine, monkeypatch, rocm, inherited, pinned):
    monkeypatch.setattr(torch.version, "hip", rocm)
    machine(2, **{f"{name}_VISIBLE_DEVICES": ids for name, ids in inherited.items()})
    assert open_device("auto", 1, hide_others=True) == GPU
    assert {k.partition("_")[0]: v for k, v in os.environ.items() if "_VISIBLE_" in k} == pinned


def test_every_mig_slice_counts_though_a_process_sees_one(machine, monkeypatch):
    machine(1, CUDA_VISIBLE_DEVICES="MIG-a,MIG-b,MIG-c")
    monkeypatch.delattr(torch.cuda, "device_count")  # it would start CUDA on the first
    assert count_gpus() == 3
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES=MIG-b"):
        open_device("cuda:1")


def test_a_worker_keeps_its_gpu_if_the_driver_started_before_it_was_pinned(machine, monkeypatch):
    machine(2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert open_device("auto", 1, hide_others=True).index == 1


def kernel_settings():
    return (
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


def test_a_gpus_kernels_are_repeatable_for_a_task_and_then_as_before(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = kernel_settings()
    with repeatable(torch.device("cpu"), is_builtin=False):
        assert kernel_settings() == before
    with repeatable(GPU, is_builtin=True):
        assert kernel_settings() == (True, False, False, True, True, ":4096:8")
    with pytest.raises(KeyError), repeatable(GPU, is_builtin=False):
        assert kernel_settings() == (True, False, True, False, False, ":4096:8")
        raise KeyError
    assert kernel_settings() == before


def test_a_worker_trains_with_those_kernels(monkeypatch, tmp_path):
    seen = set()

    def train(*arguments, real=runner.TaskRunner._train):
        seen.add(kernel_settings()[:3])
        return real(*arguments)

    def linear(input_shape, num_classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes))

    monkeypatch.setattr(runner.TaskRunner, "_train", train)
    monkeypatch.setattr(runner, "repeatable", lambda _, is_builtin: repeatable(GPU, is_builtin))
    fedmix.run(fedmix.Experiment(rounds=1), out=tmp_path, model=linear, device="cpu")
    assert seen == {(True, False, True)}
    assert kernel_settings()[:3] == (False, False, False)


def test_a_layer_with_no_deterministic_kernel_still_trains():
    x = torch.arange(4.0).view(1, 1, 4).requires_grad_()
    with repeatable(GPU, is_builtin=False), pytest.warns(UserWarning, match="deterministic"):
        pooled = torch.nn.functional.max_pool1d(x, 2, return_indices=True)
        torch.nn.functional.max_unpool1d(*pooled, 2).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0, 1]


def test_workers_never_ask_for_more_cores_than_there_are(tmp_path):
    plan = WorkerPlan(tmp_path, device="cpu", threads=1)
    assert LocalWorkers(plan, None, cohort=10**6).count == available_cores()
    with pytest.raises(InputError, match="cores"):
        LocalWorkers(WorkerPlan(tmp_path, device="cpu", threads=2), available_cores(), cohort=10)
