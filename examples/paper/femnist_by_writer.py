"""A FEMNIST run's test accuracy by the writer's size and the kind of character.

Usage: python examples/paper/femnist_by_writer.py RUN_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch

import fedmix
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.public import read_public

folder = Path(sys.argv[1])
experiment = fedmix.load_experiment(folder / "experiment.toml")
path = Path(experiment.data.path) if experiment.data.path else None
benchmark, owners = load_benchmark(experiment, path), read_public(experiment, path).owners
assert owners is not None
records, rows = benchmark.test.records, benchmark.test.rows
with torch.no_grad():
    logits = fedmix.load_model(folder)(records.x[rows])
is_right = (logits.argmax(1) == records.y[rows]).numpy()
is_digit = (records.y[rows] < 10).numpy()
writer = owners.of_row[rows.numpy()]
size = np.bincount(owners.of_row)[writer]

print("| Writers' images | Writers | Test images | Share of digits | All | Digits | Letters |")
print("|---" * 7 + "|")
for name, chosen in {
    "any number": size > 0,
    "under 200": size < 200,
    "200 to 300": (size >= 200) & (size <= 300),
    "over 300": size > 300,
}.items():
    if not chosen.any():
        continue
    shares = [is_digit[chosen], *(is_right[chosen & kind] for kind in (True, is_digit, ~is_digit))]
    figures = " | ".join(f"{100 * share.mean():.1f}" for share in shares)
    print(f"| {name} | {len(set(writer[chosen]))} | {chosen.sum()} | {figures} |")
