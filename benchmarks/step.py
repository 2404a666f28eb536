"""Time and peak memory of one training step, for each method and for textbook FedMix.

    python benchmarks/step.py [--models vgg lenet5 ...] [--device cuda] [--json FILE]

The textbook is the paper's formula by double backward, in plain fp32 PyTorch. The methods run
through the workers' engine, so their times include preparing batches and resetting the weights.
`fedmix_loss` runs in the textbook's loop. Rows are in fp32, but for `auto` where it picks bf16.
Contestants take turns, and each one's median is shown. All of them, the textbook too, get the
allocator settings of a worker. Memory is the most that tensors hold during a step, on top of the
model's weights.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from fedmix import fedmix_loss
from fedmix_common.allocator import keep_freed_memory
from workloads import BATCH, CASES, Turn, Workload, engine_turn, own_loop_turn, textbook_turn

OTHER_METHODS = ("fedavg", "fedprox", "localmix", "naivemix", "globalmix")
WITH_EVERY_METHOD = ("vgg", "lenet5")
FORMS = {"fedmix": "logits", "fedmix, loss": "loss"}


def contestants_for(name: str, work: Workload) -> dict[str, Turn]:
    methods = OTHER_METHODS if name in WITH_EVERY_METHOD else OTHER_METHODS[:1]
    settings = {method: {"method.name": method} for method in methods}
    settings |= {label: {"method.expand": form} for label, form in FORMS.items()}
    engines = {
        label: work.engine({**keys, "train.precision": "fp32"}) for label, keys in settings.items()
    }
    for label in FORMS:
        if (engine := work.engine(settings[label])).replica.precision != "fp32":
            engines[f"{label}, auto"] = engine
    return {
        "textbook": textbook_turn(work),
        **{label: engine_turn(work, engine) for label, engine in engines.items()},
        "fedmix_loss": own_loop_turn(work, fedmix_loss),
        "fedmix_loss, loss": own_loop_turn(work, partial(fedmix_loss, expand="loss")),
    }


def seconds_a_step(
    contestants: dict[str, Turn], steps: int, turns: int, clock: Callable[[], float]
) -> dict[str, float]:
    for turn in contestants.values():
        turn(1)  # warm up
    seconds: dict[str, list[float]] = {label: [] for label in contestants}
    for _ in range(turns):
        for label, turn in contestants.items():
            start = clock()
            turn(steps)
            seconds[label].append((clock() - start) / steps)
    return {label: statistics.median(each) for label, each in seconds.items()}


def wall_clock(device: torch.device) -> Callable[[], float]:
    def read() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    return read


def peak_bytes(turn: Turn, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        turn(1)
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        turn(1)
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in changes)))


def measure(
    name: str, device: torch.device, turns: int, clock: Callable[[], float]
) -> dict[str, dict[str, float]]:
    contestants = contestants_for(name, Workload(CASES[name], device))
    medians = seconds_a_step(contestants, CASES[name].steps, turns, clock)
    return {
        method: {
            "ms": 1000 * medians[method],
            "speed_up": medians["textbook"] / medians[method],
            "peak_mb": peak_bytes(turn, device) / 1e6,
        }
        for method, turn in contestants.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--plain-allocator", action="store_true", help="for every contestant")
    options = parser.parse_args()
    if not options.plain_allocator:
        keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    clock = time.thread_time if options.cpu_time else wall_clock(options.device)
    print(f"torch {torch.__version__}, {options.device}, one thread, batch {BATCH}\n")
    print("| Model | Step | ms | Speed against the textbook | Peak MB |\n|---|---|--:|--:|--:|")
    results = {}
    for name in options.models:
        results[name] = measure(name, options.device, options.turns, clock)
        for method, row in results[name].items():
            figures = f"{row['ms']:.2f} | {row['speed_up']:.2f}x | {row['peak_mb']:.1f}"
            print(f"| {name} | {method} | {figures} |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
