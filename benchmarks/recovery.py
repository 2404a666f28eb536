"""How many records gradient matching recovers from the sum of sites' updates.

python benchmarks/recovery.py 2x20 3x20 10x20 3x200 5x200 10x200

A case is SITESxRECORDS. The sites train with fedmix's own code and defaults. One of them keeps
each round's model, subtracts its own update, and looks for records whose gradients give the rest.
"""

import argparse
import logging
import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_wine
from torch import nn

from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.replica import Job
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.experiment.loading import from_keys
from fedmix_common.methods.catalogue import make_method
from fedmix_common.models import build_model
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.updates.state import GlobalState, advance
from fedmix_server.means.centres import pool_of

CLOSE, EXACT = 0.25, 0.1  # a guess's root mean square error, in standard deviations
# In round 1 the head is still zero, and in late rounds most records have no gradient left.
ROUNDS = slice(1, 9)
WEIGHTS = {"network.0": 1, "network.2": 1, "network.4": 0.1, "linear": 0.1}  # of each layer's miss


def wines(count, rng):
    """Real wines while there are enough, or else draws from a normal fitted to each cultivar."""
    x, y = load_wine(return_X_y=True)
    if count <= len(y):
        rows = rng.permutation(len(y))[:count]
        return x[rows], y[rows]
    labels = rng.choice(y, count)
    drawn = [
        rng.multivariate_normal(x[y == k].mean(0), np.cov(x[y == k].T), count) for k in range(3)
    ]
    return np.stack(drawn)[labels, np.arange(count)], labels


@dataclass
class Seen:
    """What the curious site knows, by round: each tensor has the rounds as its first axis."""

    model: nn.Module
    midway: dict  # the weights halfway through the others' steps
    gradients: dict  # the others' mean gradient


def train(parts, seed, folder):
    """Returns what the first site sees, and the inputs and labels that the others trained on."""
    keys = {"data.source": "sites", "partition.clients": len(parts), "data.classes": [0, 1, 2]}
    experiment, sites = from_keys(keys | {"seed": seed}), {}
    for number, (x, y) in enumerate(parts):
        os.environ["XDG_STATE_HOME"] = str(folder / str(number))
        (folder / str(number) / "fedmix").mkdir(parents=True)
        secret = np.random.default_rng([seed, number]).bytes(32)  # so that the holdout repeats
        (folder / str(number) / "fedmix" / "site-secret").write_bytes(secret)
        np.savez(folder / f"{number}.npz", x=x.astype("float32"), y=y)
        sites[str(number)] = Site(folder / f"{number}.npz", SitePolicy(), experiment, dry=True)
    schema = agree({name: site.describe() for name, site in sites.items()}, experiment)
    experiment = with_choices(experiment, choices_for(experiment, schema))
    make_model = partial(build_model, experiment, schema)
    engine = make_engine(experiment, schema, make_model, torch.device("cpu"))
    for site in sites.values():
        site.prepare(schema)
    subsets = {name: site.train for name, site in sites.items()}
    others, records = list(subsets)[1:], sum(map(len, subsets.values()))
    centres = [site.centres_addend(records).tensors for site in sites.values()]
    pool = pool_of({key: sum(own[key] for own in centres) for key in centres[0]}, schema)

    def mean_of(updates, names):
        total = sum(len(subsets[name]) for name in names)
        return {
            key: sum(updates[name][key] * len(subsets[name]) / total for name in names)
            for key in updates["0"]
        }

    state, midway, gradients, trained = GlobalState(0, pack(make_model().state_dict())), [], [], {}

    def keep(job, done):
        trained[job.client] = {key: own.clone() for key, own in done.model.state_dict().items()}

    for number in range(1, ROUNDS.stop + 1):
        before, options = unpack(state.weights), experiment.train
        lr = options.lr_in(number, experiment.rounds)
        jobs = []
        for name, own in subsets.items():
            method, fitted = make_method(experiment, None), options.for_client(len(own))
            jobs.append(Job(name, number, own, method, fitted, lr, pool))
        engine.load(before)
        engine.train(jobs, keep, lambda: False)
        after, kept = mean_of(trained, others), (1 - lr * options.weight_decay) ** options.steps
        reach = (1 - kept) / options.weight_decay
        midway.append({key: (before[key] + after[key]) / 2 for key in before})
        gradients.append({key: (kept * before[key] - after[key]) / reach for key in before})
        state = advance(state, pack(mean_of(trained, subsets)), before, experiment.aggregate)

    def stacked(each):
        return {key: torch.stack([one[key] for one in each[ROUNDS]]) for key in each[0]}

    x = torch.cat([subsets[name].records.x[subsets[name].rows] for name in others])
    y = torch.cat([subsets[name].records.y[subsets[name].rows] for name in others])
    return Seen(make_model(), stacked(midway), stacked(gradients)), schema, schema.standardise(x), y


def ramps_of(x, ramps):
    """Their values, with the slope of a wider ramp, or the search would stall between them."""
    middles, widths = (ramps.offsets + 0.5) / ramps.slopes, 1 / ramps.slopes
    wide = torch.sigmoid((x[:, ramps.sources] - middles) / (widths / 4).clamp(min=0.12))
    return ramps(x.detach()) + (wide - wide.detach()) * ramps.scales


def gradients_of(x, y, weights, seen):
    """The table model's mean gradient in each round, written out so that ReLUs get a slope."""
    w, scale, features = seen.midway, seen.model._scale, ramps_of(x, seen.model.ramps)

    def layer(name, inputs):
        return inputs @ w[f"{name}.weight"].mT + w[f"{name}.bias"][:, None]

    def is_on(z):
        z = z / z.detach().std(1, keepdim=True)
        soft = torch.sigmoid(4 * z)
        return torch.sigmoid(20 * z.detach()) + soft - soft.detach()

    first = layer("network.0", features)
    second = layer("network.2", first.relu())
    logits = layer("network.4", second.relu()) * scale.network + 2 * w["linear.bias"][:, None]
    logits = logits + features @ w["linear.weight"].mT * scale.linear
    error = (logits.softmax(2) - y) * weights[..., None] / len(x)
    at_second = scale.network * error @ w["network.4.weight"] * is_on(second)
    at_first = at_second @ w["network.2.weight"] * is_on(first)
    return {
        "network.0": (at_first, features),
        "network.2": (at_second, first.relu()),
        "network.4": (error * scale.network, second.relu()),
        "linear": (error * scale.linear, features),
    }


def whitener(values):
    """Shrinks the directions that all records share, which say little of any one."""
    sizes, directions = torch.linalg.eigh(values.mT @ values)
    sizes = sizes.clamp(min=0) / sizes.mean(-1, keepdim=True)
    return directions * (sizes + 0.05).rsqrt()[..., None, :] @ directions.mT


def match(seen, labels, inputs, steps):
    """Guesses at the records. The search is told how many there are of each class."""
    y = nn.functional.one_hot(labels, 3).float()
    x = (0.3 * torch.randn(len(y), inputs)).requires_grad_()
    # How often a record was drawn in a round is the sites' secret, so it is searched for too.
    weights = torch.ones(len(seen.midway["linear.bias"]), len(y), requires_grad=True)
    wanted = {name: seen.gradients[f"{name}.weight"] for name in WEIGHTS}
    with torch.no_grad():
        anyone = torch.randn(2000, inputs), torch.eye(3)[torch.randint(3, (2000,))]
        typical = gradients_of(*anyone, weights[:, :1], seen)
    sides = {name: [whitener(part) for part in pair] for name, pair in typical.items()}

    def size(name, gradient):
        return (sides[name][0] @ gradient @ sides[name][1]).square().sum((1, 2))

    whole = {name: size(name, gradient) for name, gradient in wanted.items()}
    groups = [{"params": [x], "lr": 0.3}, {"params": [weights], "lr": 0.03}]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        loss = sum(
            WEIGHTS[name] * (size(name, above.mT @ below - wanted[name]) / whole[name]).mean()
            for name, (above, below) in gradients_of(x, y, weights, seen).items()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        with torch.no_grad():
            x.add_(torch.randn_like(x), alpha=0.04 * (1 - step / steps)).clamp_(-5, 5)
            weights.clamp_(0, 3)
    return x.detach()


def errors(records, guesses):
    return torch.cdist(records, guesses).min(1).values / records.shape[1] ** 0.5


def measure(sites, records, seed, steps):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    x, y = wines(2 * sites * records, rng)  # the second half is at no site
    parts = list(zip(np.split(x, 2 * sites), np.split(y, 2 * sites), strict=True))[:sites]
    with tempfile.TemporaryDirectory() as folder:
        seen, schema, trained_on, labels = train(parts, seed, Path(folder))
    guesses = match(seen, labels, x.shape[1], steps)
    strangers = schema.standardise(torch.from_numpy(x[-len(labels) :]))
    # Small sites scale by few of their records, so errors are in the spread of all wines.
    units = torch.tensor(schema.std / load_wine().data.std(0))
    found, by_chance = (errors(own * units, guesses * units) for own in (trained_on, strangers))
    close, exact = int((found < CLOSE).sum()), int((found < EXACT).sum())
    return len(labels), close, exact, int((by_chance < CLOSE).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    logging.getLogger("fedmix").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print(f"| Case | Others' records | Within {CLOSE} | Within {EXACT} | By chance | CPU seconds |")
    for case in args.cases:
        started = time.process_time()
        counts = measure(*map(int, case.split("x")), args.seed, args.steps)
        print("", case, *counts, f"{time.process_time() - started:.0f} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
