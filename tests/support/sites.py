"""Small sites whose records can be told apart."""

import numpy as np

from fedmix_client.site.policy import SitePolicy
from fedmix_common.experiment import load_experiment

UNMASKED = SitePolicy(min_sites=1)  # for rules that need single updates


def sites_experiment(settings=None):
    base = {"rounds": 3, "data.source": "sites", "partition.clients": 3, "train.lr": 0.1}
    return load_experiment(load_experiment("demo", base), settings)


def write_site(path, classes, seed=0, records=200):
    """An .npz in which class k is a blob on the kth axis."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, records)
    np.savez(path, x=(4 * np.eye(4)[y] + rng.normal(size=(records, 4))).astype("float32"), y=y)
    return path


def three_sites(folder):
    classes_of = {"north": [0, 1], "east": [1, 2], "west": [2, 3]}
    return {
        name: write_site(folder / f"{name}.npz", classes, seed)
        for seed, (name, classes) in enumerate(classes_of.items())
    }


def join_all(server, data, /, **options):
    return [server.worker(name=name, data=path, **options) for name, path in data.items()]
