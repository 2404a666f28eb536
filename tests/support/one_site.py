"""One site, taken through a join without a coordinator."""

import numpy as np
import torch

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree
from fedmix_common.experiment import load_experiment

DECLARED = {"data.bounds": [0, 200], "data.categories": {"city": ["Oslo", "Bern"]}}


def experiment(settings=None):
    return load_experiment(
        "demo", {"data.source": "sites", "means.kind": "groups", **(settings or {})}
    )


def join(path, settings=None, policy=None, **schema_changes):
    site = Site(path, policy or SitePolicy(), experiment(settings))
    schema = agree({"site": site.describe()}, experiment(settings)).model_copy(
        update=schema_changes
    )
    site.prepare(schema)
    return site, site.release_means(), schema


def stored(means, schema):
    shape = (-1, *[1] * (means.x.dim() - 2))
    return means.x * torch.tensor(schema.std).view(shape) + torch.tensor(schema.mean).view(shape)


def same(one, other):
    return torch.equal(one.x, other.x) and torch.equal(one.y, other.y)


def rows(count, start=0):
    return [
        f"{20 + n * 0.37:.2f},{['Oslo', 'Bern'][n % 3 == 0]},{['ill', 'well'][n % 2]}"
        for n in range(start, start + count)
    ]


def write(path, lines, header="age,city,label"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *lines]))
    return path


def traceable(path, labels):
    """Record n lights pixel n, so that a mean shows who is in its group."""
    x = np.eye(len(labels), 144, dtype=np.uint8).reshape(-1, 12, 12) * 255
    np.savez(path, x=x, y=labels)
    return path


def members(means, schema):
    return [
        set((row > 0.5).nonzero().flatten().tolist()) for row in stored(means, schema).flatten(1)
    ]
