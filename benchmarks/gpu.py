"""Check the CUDA path, and time it against the textbook loop.

    python benchmarks/gpu.py [--models vgg lstm ...] [--preset [--data FOLDER]]

For each model and both forms of the loss, it checks that:
- float64 gradients on the device are the CPU's;
- training with CUDA graphs gives the weights that training without them does;
- a client's weights are the same, bit for bit, whatever was trained before;
- they are the same whether it trains alone or beside others;
- the steps were in fact replayed.
Times are of a step. "Side by side" trains 15 clients, as a round of the cifar10 preset does.
It exits non-zero if a check fails or there is no GPU. `--device cpu` tries this script's logic.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fedmix.own_loop import Expand, fedmix_loss
from fedmix_client.engines.engine import Engine
from fedmix_client.engines.replay.engine import ReplayEngine
from fedmix_client.engines.replica import Job, Trained
from fedmix_common.determinism import repeatable
from fedmix_common.devices import open_device
from fedmix_common.errors import InputError
from step import seconds_a_step, wall_clock
from workloads import BATCH, CASES, LAM, Turn, Workload, engine_turn, textbook_turn, train

FORMS: tuple[Expand, ...] = ("logits", "loss")
USUAL_MODELS = ["vgg", "lenet5", "resnet18", "own-general", "lstm"]
COHORT = 15
EAGER = {"train.engine": "eager"}
Check = tuple[str, float, float]  # what is measured, its value, and the most that passes


def distance(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def gradient_check(work: Workload, expand: Expand) -> Check:
    model = work.model().double()
    for layer in model.modules():  # the two devices would draw different masks
        layer.training = isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LSTM)
    x, y, mean_x, mean_y = work.tensors(model)
    batch = [t.double() if t.is_floating_point() else t for t in (x[:BATCH], y[:BATCH], mean_x)]

    def gradient(device: torch.device) -> Tensor:
        twin = copy.deepcopy(model).to(device)
        x, y, mean_x = (each.to(device) for each in batch)
        fedmix_loss(twin, x, y, mean_x, mean_y.double().to(device), LAM, expand).backward()
        return torch.cat([own.grad.flatten() for own in twin.parameters() if own.grad is not None])

    found, wanted = gradient(work.device).cpu(), gradient(torch.device("cpu"))
    return "gradient's distance from the CPU's", distance(found, wanted), 1e-8


def training_checks(work: Workload, expand: Expand) -> Iterator[Check]:
    """With momentum, a rate that changes, augmentation and a ragged last batch."""
    settings = {"method.expand": expand, "train.momentum": 0.5, "train.lr_decay": 0.5}
    settings |= {"train.augment": not work.is_text, "train.logit_adjust": True}
    start = {name: own.detach() for name, own in work.model().named_parameters()}

    def changes(
        engine: Engine, clients: str, records: int = 2 * BATCH + 7, number: int = 3
    ) -> Tensor:
        found: dict[str, Tensor] = {}

        def keep(job: Job, trained: Trained) -> None:
            new = trained.model.state_dict()
            parts = [(new[key].cpu() - old).flatten() for key, old in start.items()]
            found[job.client] = torch.cat(parts)

        train(engine, [work.job(engine, records, number, client) for client in clients], keep)
        return torch.cat([found[client] for client in clients])

    used = work.engine(settings)
    changes(used, "a", BATCH, 1)
    later, first = changes(used, "a"), changes(work.engine(settings), "a")
    eager = changes(work.engine(settings | EAGER), "a")
    yield "update's distance from an eager one", distance(later, eager), 1e-3
    yield "weights that depend on earlier work", float((later != first).sum()), 0
    together, alone = changes(used, "abcdef"), torch.cat([changes(used, each) for each in "abcdef"])
    yield "weights that depend on other clients", float((together != alone).sum()), 0
    if work.device.type == "cuda":  # on a CPU, heavy steps are not worth replaying
        is_replaying = isinstance(used, ReplayEngine) and used.lanes[0].is_replaying
        yield "fell back to eager steps", float(not is_replaying), 0


def timings(work: Workload, steps: int) -> Iterator[tuple[str, float]]:
    def seconds(turn: Turn) -> float:
        return seconds_a_step({"": turn}, steps, 3, wall_clock(work.device))[""]

    def side_by_side(settings: dict[str, str]) -> float:
        engine = work.engine(settings)

        def turn(steps: int) -> None:
            jobs = [work.job(engine, steps * BATCH, client=str(number)) for number in range(COHORT)]
            train(engine, jobs)

        return seconds(turn) / COHORT

    paper = {"method.expand": "loss"}
    yield "textbook", seconds(textbook_turn(work))
    yield "loss, eager", seconds(engine_turn(work, work.engine(paper | EAGER)))
    yield "loss, alone", seconds(engine_turn(work, work.engine(paper)))
    yield "loss, side by side", side_by_side(paper)
    yield "loss, side by side, bf16", side_by_side(paper | {"train.precision": "bf16"})
    yield "logits, side by side", side_by_side({})
    yield "fedavg, side by side", side_by_side({"method.name": "fedavg"})


def report(model: str, work: Workload, steps: int) -> list[bool]:
    """Print a model's checks and times. Returns whether each check passed."""
    passed = []
    for expand in FORMS:
        for what, value, most in (gradient_check(work, expand), *training_checks(work, expand)):
            passed.append(value <= most)
            print(f"{'ok  ' if passed[-1] else 'FAIL'} {model}, {expand}: {what}: {value:.3g}")
    seconds = {}
    for label, each in timings(work, steps) if steps else ():
        seconds[label] = each
        print(f"time {model}, {label}: {1000 * each:.3f} ms, {seconds['textbook'] / each:.1f}x")
    return passed


def run_preset(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedmix", "run", "cifar10", "--out", f"{folder}/run"]
        command += ["--device", options.device, *(f"--set={each}" for each in options.set)]
        command += [f"--set=data.path={options.data}"] if options.data else []
        start = time.perf_counter()
        status = subprocess.run(command, check=False).returncode
    print(f"The cifar10 preset took {(time.perf_counter() - start) / 60:.1f} minutes.")
    return status == 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=USUAL_MODELS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=50, help="in one timed turn; 0 only checks")
    parser.add_argument("--preset", action="store_true", help="also run the whole cifar10 preset")
    parser.add_argument("--data", type=Path, help="a local copy of CIFAR-10")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE, for the preset")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    try:
        device = open_device(options.device)
    except InputError as error:
        sys.exit(f"Nothing was checked, because this needs a GPU. {error}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU: no CUDA ran"
    print(f"torch {torch.__version__}, on {name}")
    passed = []
    for model in options.models:
        case = CASES[model]
        is_builtin = isinstance(case.model, str) and ":" not in case.model
        with repeatable(device, is_builtin):
            work = Workload(case, device, max(3, options.steps) * BATCH)
            passed += report(model, work, options.steps)
    if options.preset:
        passed.append(run_preset(options))
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} checks failed.")


if __name__ == "__main__":
    main()
