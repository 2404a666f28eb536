"""Real coordinators and workers in this process, over real gRPC on loopback."""

import asyncio
import hashlib
import math
import threading
import time
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path

from torch import nn

from fedmix import event_loop
from fedmix.planning import plan_server
from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_client.worker import work
from fedmix_common.experiment import load_experiment
from fedmix_common.wire.invite import Invite
from fedmix_server import serving
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.trust.secrets import Secrets

SMALL = {
    "recipe": "plain",
    "rounds": 2,
    "clients_per_round": 4,
    "partition.clients": 5,
    "partition.records_per_client": 23,
    "train.epochs": 1,
}


def small(settings=None):
    return load_experiment(load_experiment("demo", SMALL), settings)


def model_hash(folder):
    return hashlib.sha256((Path(folder) / "model.safetensors").read_bytes()).hexdigest()


def eventually(condition, seconds=60):
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        time.sleep(0.01)
    return value


class Running:
    """A coroutine on the product's event loop."""

    def __init__(self, coroutine):
        self._ended = threading.Event()

        async def watched():
            try:
                return await coroutine
            finally:
                self._ended.set()

        self.future = event_loop.start(watched())

    def result(self):
        return self.future.result(120)

    def stop(self):
        wait([self.future], 0.01)
        self.future.cancel()
        assert self._ended.wait(60)


class Lab:
    """Starts things, and stops whatever is left when the test ends."""

    def __init__(self, folder):
        self.root = folder
        self.started = []

    def start(self, coroutine):
        self.started.append(Running(coroutine))
        return self.started[-1]

    def serve(self, experiment, name="run", model=None, **changes):
        return Server(self, experiment, name, model, changes)

    def train(self, experiment, name="run", workers=1, model=None):
        """Run to the end, and return the run folder."""
        server = self.serve(experiment, name, model)
        method = experiment.method.name if experiment.method.is_custom else None
        for _ in range(workers):
            server.worker(model=model, method=method)
        return server.finished()

    def close(self):
        for running in self.started:
            running.stop()


class Server:
    def __init__(self, lab, experiment, name, model, changes):
        self._lab = lab
        self.folder = RunFolder(lab.root / name)
        self.secrets = Secrets(lab.root / f"{name}-secrets")
        self.secrets.probe_invite.unlink(missing_ok=True)
        plan = plan_server(experiment, self.folder.path, self.secrets.folder, model)
        self.plan = replace(plan, **{"settle": 0, "on_end": lambda folder: None, **changes})
        self.running = lab.start(serving.serve(self.plan))
        eventually(lambda: self.secrets.probe_invite.exists() or self.running.future.done())
        if self.running.future.done():
            self.running.result()
        event_loop.run_to_end(asyncio.sleep(0.002))  # the port opens just after

    @property
    def invite(self):
        return Invite.read(self.secrets.common_invite)

    def worker(self, **options):
        """Unless it is given a policy, a site accepts sums as small as the run's."""
        options.setdefault("invite", self.secrets.common_invite)
        if options.get("data") is not None:
            fewest = min(SitePolicy.min_sites, self.plan.experiment.updates_needed)
            options.setdefault("policy", SitePolicy(min_sites=fewest))
            if options["policy"].min_records is None:  # the tests' sites are small
                options["policy"] = replace(options["policy"], min_records=0)
        return self._lab.start(work(WorkerPlan(device="cpu", **options)))

    def finished(self):
        self.running.result()
        return self.folder

    def rounds_done(self):
        return self.folder.metrics.count()


def linear(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), classes))
