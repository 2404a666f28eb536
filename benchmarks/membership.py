"""Whether someone who holds a photo can tell from a site's means that it took part.

    python benchmarks/membership.py --data ~/datasets

A site holds some CIFAR-10 images of one class, and no other site has that class, so masks hide
nothing. The attacker has 2,000 other images of the class. It whitens the photo and the means with
them, and correlates the two. Its ridge is the one that turns out best. An AUC of 0.5 is no leak.
"""

import argparse
import logging
import math
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import fedmix
from fedmix_client.site.site import Site
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.class_sums import shrunk

SIZES = (50, 500, 2500)
REFERENCE, OUTSIDERS = 2000, 500
RIDGES = (0.001, 0.01, 0.1, 1, 10, 100)  # times the mean variance of a value


def released(images, settings):
    """By a new site, with a secret of its own, that trains on all of the images."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        path, x = Path(folder) / "site.npz", images.permute(0, 2, 3, 1)
        np.savez(path, x=x, y=np.zeros(len(x), int))
        settings = {"data.source": "sites", "data.holdout": 1e-6} | settings
        experiment = fedmix.load_experiment(fedmix.Experiment(), settings)
        site = Site(path, fedmix.SitePolicy(allow_rehearsal=True), experiment, dry=True)
        assert site.describe().records == len(images)
        return site.release().means if experiment.shares_groups else site.centres()[1]


class Attacker:
    def __init__(self, reference, view):
        self.view = view
        values = view(reference).flatten(1)
        self.mean = values.mean(0)
        _, roots, self.axes = torch.linalg.svd(values - self.mean, full_matrices=False)
        self.variances = roots**2 / len(values)

    def whitened(self, values, ridge):
        floor = ridge * self.variances.sum() / values.shape[1]
        scales = (floor / (self.variances + floor)).sqrt() - 1
        return values + (values @ self.axes.T * scales) @ self.axes

    def scores(self, photos, means, ridge):
        own = self.whitened(self.view(photos).flatten(1) - self.mean, ridge)
        own /= own.norm(dim=1, keepdim=True)
        if len(getattr(means, "signed", ())):  # the signs are secret, so only sizes count
            return (own @ self.whitened(means.signed.flatten(1), ridge).T).square().mean(1)
        return own @ self.whitened(means.x.flatten(1) - self.mean, ridge)[0]


def as_a_site_clips(reference):
    """The attacker knows how a site shrinks and clips its records."""
    mean = reference.float().mean((0, 2, 3), keepdim=True)
    std = reference.float().std((0, 2, 3), keepdim=True)

    def view(images):
        x = shrunk((images - mean) / std, (3, 8, 8))
        x *= (math.sqrt(3 * 8 * 8) / x.flatten(1).norm(dim=1)).clamp_max(1).view(-1, 1, 1, 1)
        return mean + std * x

    return view


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--classes", type=int, default=4)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    benchmark = load_benchmark(fedmix.load_experiment("cifar10-small"), args.data)
    records, rng = next(iter(benchmark.clients.values())).records, np.random.default_rng(0)
    aucs = defaultdict(lambda: defaultdict(list))
    for label in range(args.classes):
        rows = torch.from_numpy(rng.permutation(np.flatnonzero(records.y == label)))
        reference, rest = records.x[rows[:REFERENCE]], records.x[rows[REFERENCE:]]
        exact = Attacker(reference, torch.Tensor.float)
        kinds = {
            "Noisy centres": ({}, Attacker(reference, as_a_site_clips(reference))),
            "One exact mean": ({"means.kind": "groups"}, exact),
            "Signed sums": ({"means.rehearse": 0.1}, exact),
        }
        for size in SIZES:
            for kind, (settings, attacker) in kinds.items():
                for _ in range(1 if settings else 20 if size < OUTSIDERS else 4):
                    order, tried = (
                        torch.from_numpy(rng.permutation(len(rest))),
                        min(size, OUTSIDERS),
                    )
                    means = released(rest[order[:size]], settings)
                    photos = rest[torch.cat([order[:tried], order[-OUTSIDERS:]])]
                    truth = np.arange(len(photos)) < tried
                    for ridge in RIDGES:
                        scores = attacker.scores(photos, means, ridge)
                        aucs[kind, size][ridge].append(roc_auc_score(truth, scores))
    for (kind, size), found in sorted(aucs.items()):
        best = max(found.values(), key=np.mean)
        error = np.std(best, ddof=1) / math.sqrt(len(best))
        print(f"{kind}, {size} records: AUC {np.mean(best):.3f} ± {error:.3f} ({len(best)} sites)")


if __name__ == "__main__":
    main()
