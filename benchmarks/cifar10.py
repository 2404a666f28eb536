"""The GPU's checks, then the paper's CIFAR-10 table seed by seed, some minutes at a time.

    python benchmarks/cifar10.py --out benchmarks/results/cifar10 [--data FOLDER]

Run it until it exits with 0. Exit code 75 means that time ran out, and the same command goes on.
All that it needs for that is in --out, which may move, as may the data. Commit that folder: its
.gitignore leaves out weights and logs. `--device cpu` with `--set` tries this script's logic.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tomli_w

from fedmix.cli.console import show_log
from fedmix.sweep.outcome import read_outcome
from fedmix.sweep.schedule import pending_cells
from fedmix.sweep.spec import Sweep, load_sweep
from fedmix.sweep.sweeping import run_sweep
from fedmix_common.devices import usable_gpus
from fedmix_common.errors import FedmixError, InputError
from fedmix_common.experiment import parse_settings
from fedmix_common.experiment.loading import read_toml
from fedmix_common.storage import write_atomically
from fedmix_server.storage.lock import exclusive
from fedmix_server.storage.run_folder import RunFolder
from gpu import USUAL_MODELS
from workloads import CASES

HERE = Path(__file__).parent
OUT_OF_TIME = 75
IGNORED = "*.safetensors\n*.log\n*.html\ndetails/\npartition.json\nfailure.txt\n.*\n!.gitignore\n"


def check(model: str, folder: Path, device: str, stop_at: float) -> str:
    """Whether gpu.py's checks `passed` or `failed`. Their output is kept, and they run once."""
    for verdict in ("passed", "failed"):
        if (folder / f"{model}-{verdict}.txt").exists():
            return verdict
    command = [sys.executable, HERE / "gpu.py", "--models", model, "--steps=0", "--device", device]
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=max(0, stop_at - time.monotonic()),
        )
    except subprocess.TimeoutExpired:
        return "not run"
    verdict = "failed" if done.returncode else "passed"
    write_atomically(folder / f"{model}-{verdict}.txt", done.stdout)
    return verdict


@contextmanager
def unpacked(sweep: Sweep, out: Path) -> Iterator[None]:
    """Between calls the folder is small, and names no path on the machine that made it."""
    for cell in sweep.cells:
        set_data_path(out / cell.name, cell.experiment.data.path)
        has_checkpoint = RunFolder(out / cell.name).checkpoints.rounds()
        if read_outcome(out, cell).state == "unfinished" and not has_checkpoint:
            print(f"{cell.name} has no checkpoint here, so it starts again.")
            shutil.rmtree(out / cell.name)
    try:
        yield
    finally:
        for cell in sweep.cells:
            folder = RunFolder(out / cell.name)
            is_settled = read_outcome(out, cell).is_settled
            folder.checkpoints.keep_only([] if is_settled else folder.checkpoints.rounds()[-1:])
            if is_settled:
                (folder.path / "model.safetensors").unlink(missing_ok=True)
            set_data_path(folder.path, None)


def set_data_path(run: Path, path: str | None) -> None:
    """A run still refuses other records, by their fingerprint."""
    if (file := run / "experiment.toml").exists():
        experiment = read_toml(file)
        experiment["data"].pop("path", None)
        experiment["data"] |= {"path": path} if path else {}
        write_atomically(file, tomli_w.dumps(experiment))


def with_rows(sweep: Sweep, names: list[str]) -> Sweep:
    rows = {row.method: row for row in sweep.rows}
    if unknown := set(names) - rows.keys():
        raise InputError(f"There is no row {min(unknown)}. Choose from: {', '.join(rows)}.")
    return replace(sweep, rows=[rows[name] for name in dict.fromkeys(names or rows)])


def go_on(options: argparse.Namespace) -> int:
    """Do what there is time for, and return the exit code."""
    stop_at = time.monotonic() + 60 * options.minutes
    settings = parse_settings(options.set) | ({"data.path": options.data} if options.data else {})
    sweep = with_rows(load_sweep(HERE / "cifar10.toml", settings), options.rows)
    out, device = options.out, options.device
    usable_gpus(device)  # the lack of one is an error, and no failed check
    write_atomically(out / ".gitignore", IGNORED)
    with exclusive(out / "checks"), unpacked(sweep, out):
        verdicts = {name: check(name, out / "checks", device, stop_at) for name in options.models}
        table = run_sweep(sweep, out, options.jobs, device=device, stop_at=stop_at)
        left = pending_cells(sweep, out)
    for name, verdict in verdicts.items():
        print(f"Checks of {name}: {verdict}")
    print(table.text(), end="")
    table.raise_failures()
    if left or "not run" in verdicts.values():
        print(f"Time ran out with {len(left)} runs left. The same command goes on.")
        return OUT_OF_TIME
    if "failed" in verdicts.values():
        raise FedmixError(f"A check failed. Delete its file in {out / 'checks'} to repeat it.")
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="a local copy of CIFAR-10")
    parser.add_argument("--minutes", type=float, default=9, help="after which runs are stopped")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default, one a GPU")
    parser.add_argument("--rows", nargs="+", default=[], help="run and tabulate only these")
    parser.add_argument("--models", nargs="*", choices=list(CASES), default=USUAL_MODELS)
    parser.add_argument("--set", action="append", default=[], help="as for `fedmix sweep`")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show_log()
    try:
        sys.exit(go_on(options))
    except FedmixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
