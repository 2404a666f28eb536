"""Running out of memory fails a task, which is tried again. It never changes a result."""

import itertools

import pytest
import torch
from torch import nn

from fedmix_client.engines import tuning
from fedmix_common.data.records import Means
from fedmix_common.errors import WorkerError
from fedmix_common.evaluation import evaluate
from fedmix_common.memory import is_out_of_memory
from fedmix_server.rounds.benchmark_phase import BenchmarkPhase
from fedmix_server.workers.registry import WorkerRegistry
from fedmix_server.workers.worker import Worker
from support.federation import model_hash, small
from support.networks import Custom, piecewise
from support.tiny import random_subset, schema_of, train, trainer_of

IMAGES = schema_of((2, 6, 6), 3, "image")
POOL = Means(torch.linspace(-1, 1, 288).view(4, 2, 6, 6), torch.eye(3)[[0, 1, 2, 0]])
SHARE = random_subset(23, (2, 6, 6), 3)


def short_of_memory(at, training=True):
    """A layer that fails in one of its passes."""
    passes = itertools.count(1)

    def forward(m, x):
        if m.training == training and next(passes) == at:
            torch.empty(2**60, dtype=torch.uint8, device="cpu")
        return x

    return Custom(forward)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("required rank 4 tensor to use channels_last memory format"), False),
    ],
)
def test_a_lack_of_memory_is_known(error, expected):
    assert is_out_of_memory(error) == expected


@pytest.mark.parametrize("at", range(1, 7))  # three to record, two to verify, then the last batch
def test_training_fails_and_then_gives_the_undisturbed_weights(at):
    calm, short = (
        trainer_of({}, IMAGES, lambda n=n: piecewise(nn.Dropout(0.3), short_of_memory(n)))[0]
        for n in (0, at)
    )
    with pytest.raises(RuntimeError, match="allocate"):
        train(short, SHARE, POOL)
    torch.testing.assert_close(train(short, SHARE, POOL), train(calm, SHARE, POOL), rtol=0, atol=0)
    assert short.is_replaying


def test_the_choice_of_precision_does_not_depend_on_memory():
    assert tuning._runs_in_bf16(piecewise(short_of_memory(1, False)), SHARE.records.x)


def test_the_choice_of_layout_does_not_depend_on_memory():
    model, seen = piecewise(short_of_memory(1, False)), []
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    evaluate(model, IMAGES, SHARE)
    assert seen[-1].is_contiguous(memory_format=torch.channels_last)


def test_a_lone_worker_tries_again_and_the_run_ends_with_the_undisturbed_hash(lab, caplog):
    def run(at):
        def make(_, classes):
            layers = nn.Linear(64, 9), short_of_memory(at), nn.ReLU(), nn.Linear(9, classes)
            return nn.Sequential(nn.Flatten(), *layers)

        return model_hash(lab.train(small(), f"run{at}", model=make).path)

    assert run(8) == run(0)
    assert "can't allocate memory" in caplog.text


@pytest.mark.parametrize(
    ("words", "times"), [("OutOfMemoryError: 2 GiB", [0, 1, 3]), ("KeyError: 'x'", [0])]
)
def test_a_failure_that_recurs_soon_ends_the_run(words, times):
    now, tried = 0, []
    registry = WorkerRegistry(lambda: now)
    registry.join(Worker("w"))
    registry.mark_ready("w")
    phase = BenchmarkPhase(registry, "train", 1, {"a": 10}, most_clients=10)
    with pytest.raises(WorkerError, match=words):
        while now < 10:
            for attempt in phase.assign():
                tried.append(now)
                phase.fail(attempt, WorkerError(words))
            phase.obstacle()
            now += 1
    assert tried == times
