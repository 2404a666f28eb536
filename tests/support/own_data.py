"""Users' own files, as a site or as a benchmark reads them."""

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.experiment import load_experiment


def write_columns(path, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def sites_experiment(settings=None):
    return load_experiment("demo", {"data.source": "sites", **(settings or {})})


def prepared(data, settings=None, policy=None):
    """A site that has joined a run of its own, and that run's schema."""
    experiment = sites_experiment(settings)
    site = Site(data, policy or SitePolicy(), experiment)
    schema = agree({"site": site.describe()}, experiment)
    site.prepare(schema)
    return site, schema


def on_one_machine(path, settings=None):
    keys = {"data.source": "files", "data.path": str(path), "partition.clients": 2}
    experiment = load_experiment("demo", {**keys, "partition.kind": "iid", **(settings or {})})
    return experiment, load_benchmark(experiment, path)
