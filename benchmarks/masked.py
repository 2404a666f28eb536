"""Times both halves of a masked update, in one process, with no network.

A site's time runs from its trained weights to its seed, with the hashes for the masks and the audit
log. The coordinator's runs from the offers to the next weights. Prints one JSON line, as
flower/secagg.py does.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

import torch

from fedmix import SitePolicy, load_experiment
from fedmix_client.site.sums import SiteSums
from fedmix_common.allocator import keep_freed_memory
from fedmix_common.audit import site_audit
from fedmix_common.masking.roster import words_for
from fedmix_common.methods.base import Method
from fedmix_common.tensors.codec import pack, runs
from fedmix_common.updates.pipeline import Pipeline, Upload
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.rounds.sum_collectors import OfferCollector, UploadCollector
from fedmix_server.workers.registry import WorkerRegistry
from fedmix_server.workers.worker import Worker
from transport import Ballast

RECORDS = 1000


def one_round(number, pipeline, start, trained, sites):
    seconds, sent, model = Counter(), 0, pack(start)
    registry, masking = WorkerRegistry(time.monotonic), pipeline.masking
    task = pb.Task(id=pb.TaskId(run="run", round=number), kind=pb.Task.TRAIN)
    offers, attempts = OfferCollector(registry, "run", len(sites)), {}

    @contextmanager
    def timing(side):
        began = time.thread_time()
        yield
        seconds[side] += time.thread_time() - began

    def take(collector, name, result, payloads):
        with timing("coordinator"):
            collector.check(attempts[name], result, {n: own.layout for n, own in payloads.items()})
            collector.add(attempts[name], result, payloads)

    for name, site in sites.items():
        registry.join(Worker(name))
        attempts[name] = registry.start("train", number, name, (name,), RECORDS)
        with timing("site"):
            upload = Upload(pipeline, model, 1, torch.device("cpu"))
            upload.add(trained[name], RECORDS)
            offer = site.offer(
                task, {"model": model}, masking.at_worker(upload.packed(), 1, RECORDS)
            )
        take(offers, name, pb.Result(offer=offer), {})
    roster = pb.Roster(attempt=number, members=offers.offers)
    uploads, seeds = UploadCollector("update", words_for(masking.words, roster)), {}
    for name, site in sites.items():
        with timing("site"):
            payloads = site.upload(roster)
            site_audit().sent("update", payloads["update"].buffer.data)
            seeds[name] = site.open(number)
        sent += len(payloads["update"].buffer) + offers.offers[name].ByteSize() + len(seeds[name])
        take(uploads, name, pb.Result(), payloads)
    with timing("coordinator"):
        result = masking.at_coordinator(model, uploads.opened(seeds))
    exact = sum(runs(pack(own))[0].double() for own in trained.values()) / len(sites)
    return {
        "site_seconds": seconds["site"] / len(sites),
        "coordinator_seconds": seconds["coordinator"],
        "upload_mb": sent / len(sites) / 1e6,
        "rms_error": float((runs(result)[0] - exact).square().mean().sqrt()),
    }


def measure(options):
    experiment = load_experiment(
        "demo", {"data.source": "sites", "partition.clients": options.sites}
    )
    start = {name: own / 20 for name, own in Ballast(options.megabytes).state_dict().items()}
    pipeline = Pipeline(experiment, Method(), pack(start).layout, start.keys())
    names = [f"site {index}" for index in range(options.sites)]
    sites = {name: SiteSums(SitePolicy(), experiment, pb.Welcome(name=name)) for name in names}
    trained = {
        site: {name: own + torch.randn_like(own) / 100 for name, own in start.items()}
        for site in names
    }
    rounds = [one_round(n + 1, pipeline, start, trained, sites) for n in range(options.rounds)]
    return {key: statistics.median(own[key] for own in rounds) for key in rounds[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--megabytes", type=float, default=14)
    parser.add_argument("--rounds", type=int, default=7)
    keep_freed_memory()  # as the command does
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state
        print(json.dumps(measure(parser.parse_args())))
