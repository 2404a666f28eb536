"""Times fedmix and its baselines side by side, and prints the ratios. Use an idle Linux machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedmix
from fedmix_common.data.benchmark import load_benchmark
from fedmix_server.rounds.cohort import choose_cohort
from measure import FEDMIX, set_options

HERE = Path(__file__).parent
ROUND_SHAPES = [(15, 14, 15), (8, 100, 6), (15, 0.1, 200)]  # workers, megabytes, rounds


def measured(python, script, *words, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [python, HERE / script, *words, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def row(work, theirs, ours, unit, note=""):
    print(f"| {work} | {theirs:.4g} {unit} | {ours:.4g} {unit} | {theirs / ours:.2f}x | {note} |")
    sys.stdout.flush()


def compare_rounds(work, theirs, **shape):
    ours = measured(sys.executable, "transport.py", **shape)
    recorded = measured(sys.executable, "transport.py", "--record", **shape)
    note = "{seconds_per_round:.3g} s with evaluation and checkpoints".format(**recorded)
    row(work, theirs["seconds_per_round"], ours["seconds_per_round"], "s", note)
    if "server_peak_rss_mb" in theirs and shape["megabytes"] > 1:
        peaks = [each["server_peak_rss_mb"] for each in (theirs, ours, recorded)]
        row("Its coordinator's peak memory", *peaks[:2], "MB", f"{peaks[2]} MB with both")


def rounds(options):
    for clients, megabytes, count in ROUND_SHAPES:
        shape = {"clients": clients, "megabytes": megabytes, "rounds": count}
        theirs = measured(options.flower, "flower/rounds.py", **shape)
        compare_rounds(f"Round, {clients} workers, {megabytes} MB", theirs, **shape)


def masks(options):
    ours = measured(sys.executable, "masked.py")
    for shares in (16, 5):
        theirs = measured(options.flower, "flower/secagg.py", shares=shares)
        note = f"SecAgg+ with {shares} shares"
        for side in ("site", "coordinator"):
            times = (1000 * each[f"{side}_seconds"] for each in (theirs, ours))
            row(f"Masked sum, 16 sites, 14 MB: {side}", *times, "ms", note)
        bare = 1000 * (theirs["coordinator_seconds"] - theirs["strategy_seconds"])
        row("The same, less Flower's FedAvg", bare, 1000 * ours["coordinator_seconds"], "ms", note)
        row("Its upload", theirs["upload_mb"], ours["upload_mb"], "MB", note)
        row("Its RMS error", theirs["rms_error"], ours["rms_error"], "", note)
    shape = {"clients": 16, "megabytes": 14, "rounds": 15}
    theirs = measured(options.flower, "flower/rounds.py", **shape)["seconds_per_round"]
    ours = measured(sys.executable, "transport.py", "--sites", **shape)["seconds_per_round"]
    row("Round, 16 sites, 14 MB", theirs, ours, "s", "Ours is masked, and Flower's is not")


def simulation(options):
    if os.geteuid():
        print("Flower's simulation is left out: isolating Ray needs root.", file=sys.stderr)
        return
    shape = {"clients": 15, "workers": 2, "megabytes": 14, "rounds": 15}
    theirs = measured(options.flower, "flower/simulation.py", **shape)
    compare_rounds("Round, 15 clients on 2 workers, 14 MB", theirs, **shape)


def femnist(options):
    settings = {"rounds": options.femnist_rounds}
    settings |= {"data.path": str(options.femnist)} if options.femnist else {}
    with tempfile.TemporaryDirectory() as root:
        export_clients(
            fedmix.load_experiment("femnist", settings), options.femnist, f"{root}/a.npz"
        )
        theirs = measured(options.flower, "flower/femnist.py", f"{root}/a.npz")["seconds"]
        began = time.perf_counter()
        words = ["run", "femnist", *set_options(settings), "--device=cpu", "--out", f"{root}/run"]
        subprocess.run([*FEDMIX, *words], check=True, capture_output=True)
        ours = time.perf_counter() - began
        accuracy = fedmix.RunResult(Path(root, "run")).accuracy
    note = f"Ours evaluates and checkpoints each round, and ends at {accuracy:.1%}"
    row(f"`femnist`, {options.femnist_rounds} rounds", theirs, ours, "s", note)


def export_clients(experiment, path, file):
    data, arrays, means = load_benchmark(experiment, path), {}, []
    names = list(data.clients)
    for index, share in enumerate(data.clients.values()):
        records = share.take(slice(None))
        x = data.schema.standardise(records.x)
        arrays |= {f"x{index}": x, f"y{index}": records.y}
        means.append(fedmix.make_means(x, records.y, len(data.schema.classes), "all"))
    cohorts = [
        [names.index(name) for name in choose_cohort(experiment.seed, number + 1, names, 10)]
        for number in range(experiment.rounds)
    ]
    mean_x, mean_y = (torch.cat(part) for part in zip(*means, strict=True))
    np.savez(file, cohorts=cohorts, mean_x=mean_x, mean_y=mean_y, **arrays)


if __name__ == "__main__":
    against_flower = {part.__name__: part for part in (rounds, masks, simulation, femnist)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", required=True, help="the python of Flower's environment")
    parser.add_argument("--only", nargs="+", choices=["step", *against_flower])
    parser.add_argument("--femnist", type=Path, help="a local copy of FEMNIST")
    parser.add_argument("--femnist-rounds", type=int, default=200)
    options = parser.parse_args()
    chosen = options.only or ["step", *against_flower]
    if "step" in chosen:
        subprocess.run([sys.executable, HERE / "step.py"], check=True)
    print("\n| Work | Flower | fedmix | Ratio | Note |\n|---|---|---|---|---|", flush=True)
    for name in filter(chosen.__contains__, against_flower):
        against_flower[name](options)
