"""Kills, freezes and cuts a sites run at every kind of message, and checks that nothing changes."""

import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from os import environ

import numpy as np
from sklearn.datasets import load_digits

import fedmix
from fedmix_server.storage.run_folder import RunFolder
from support.federation import eventually, model_hash
from support.processes import command, settings_of
from support.relay import Relay
from support.tap import Steps, Tap

CLASSES = {"north": [0, 1, 2], "east": [3, 4, 5], "west": [6, 7, 8, 9]}
FAULTS = ["kill_site", "kill_coordinator", "freeze_site", "freeze_coordinator", "cut", "mute"]
JOINING = ["hello", "welcome", "description", "schema", "ready"]
STEPS = [f"{step}{part}" for step in ("", "UPLOAD ", "OPEN ") for part in ("task", "result")]
# A run makes these sums once, so each of their steps can be struck only at its start, in order.
ONCE = [f"{kind} {step}" for kind in ("STATISTICS", "MEAN_SUMS") for step in STEPS]
EACH_ROUND = [
    "model",
    *(f"{kind} {step}" for kind in ("TRAIN", "VALIDATE", "EVALUATE") for step in STEPS),
]
PHASES = [*JOINING, "pool", *EACH_ROUND]
# A site whose batches follow the experiment's seed, so that two runs can be compared bit for bit.
SEEDED_SITE = """
import fedmix.cli, fedmix_client.client_data
fedmix_client.client_data.SiteData.seed = lambda self: None
fedmix.cli.main()
"""
_LONG_FREEZE = 20.0  # seconds, by which the peers have given it up


class Federation:
    """Real processes, which are started again whenever they are killed."""

    def __init__(self, root, name, rounds, plan=()):
        self.folder, self.struck = RunFolder(root / name), Counter()
        self._root, self._rounds, self._plan = root, rounds, list(plan)
        self._lock, self._processes = threading.Lock(), {}
        self._steps = {site: Steps() for site in CLASSES}
        self._log = (root / f"{name}.log").open("a")
        self._keys, self._last_round = root / f"{name}-keys", 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._taps = {site: Tap(self._port, partial(self._see, site)) for site in CLASSES}
        self._links = {site: Relay(tap.address) for site, tap in self._taps.items()}

    def run(self, seconds):
        try:
            self._start("coordinator")
            eventually((self._keys / "invite.json").exists, 120)
            for site in CLASSES:
                self._start(site)
            eventually(self._has_finished, seconds)
        finally:
            with self._lock:
                self._plan.clear()
                for process in self._processes.values():
                    process.kill()
                    process.wait()
            for each in (*self._links.values(), *self._taps.values(), self._log):
                each.close()
        return self.folder

    def kill_site(self, site):
        self._start(site)

    def kill_coordinator(self, _site):
        self._start("coordinator")

    def freeze_site(self, site):
        process = self._processes[site]
        process.send_signal(signal.SIGSTOP)
        frozen = self.struck["freeze_site"] + self.struck["freeze_coordinator"]
        thaw = threading.Timer(
            2.0 if frozen % 3 else _LONG_FREEZE, process.send_signal, [signal.SIGCONT]
        )
        thaw.daemon = True
        thaw.start()

    def freeze_coordinator(self, _site):
        self.freeze_site("coordinator")

    def cut(self, site):
        self._links[site].cut()

    def mute(self, site):
        self._links[site].mute()

    def _see(self, site, message):
        phase = self._steps[site].of(message)
        with self._lock:
            if not self._plan or site != self._plan[0][2]:
                return
            fault, wanted, _ = self._plan[0]
            if phase == wanted:
                self._plan.pop(0)
                getattr(self, fault)(site)
                self.struck.update([fault, phase])
            elif phase == "TRAIN task" and message.task.id.round > self._last_round:
                self._last_round = message.task.id.round
                if wanted not in EACH_ROUND:  # the rest come only after connecting
                    self.cut(site)

    def _has_finished(self):
        time.sleep(0.2)
        with self._lock:
            codes = {name: process.poll() for name, process in self._processes.items()}
        assert set(codes.values()) <= {None, 0}, (codes, self._log.name)
        return set(codes.values()) == {0}

    def _start(self, name):
        if older := self._processes.get(name):
            older.kill()
            older.wait()
        if name == "coordinator":
            values = {"data.source": "sites", "partition.clients": 3, "rounds": self._rounds}
            words = command("server", *settings_of(values), f"--out={self.folder.path}")
            words += [f"--secrets={self._keys}", f"--listen=127.0.0.1:{self._port}"]
        else:
            words = [sys.executable, "-c", SEEDED_SITE, "client", f"--name={name}"]
            words += [f"--invite={self._keys}/invite.json", "--min-records=0"]
            words += [f"--data={self._root}/{name}.npz", f"--server={self._links[name].address}"]
        self._processes[name] = subprocess.Popen(
            [*words, "--threads=1"],
            stdout=self._log,
            stderr=self._log,
            env=environ | {"XDG_STATE_HOME": str(self._root / f"{name}-state")},
        )


def draw_plan(seed, count, faults=FAULTS):
    """Every phase comes once before any comes again. The first sums are always interrupted."""
    rng = random.Random(seed)
    plan = [(rng.choice(["cut", "kill_site", "kill_coordinator"]), step, "west") for step in ONCE]
    while len(plan) < count:
        phases = rng.sample(PHASES, len(PHASES))
        plan += [(rng.choice(faults), phase, rng.choice([*CLASSES])) for phase in phases]
    return plan[:count]


def survive(root, plan, seconds):
    """Return what struck, and the accuracy. Raises unless the run equals an undisturbed one."""
    x, y = load_digits(return_X_y=True)
    x, is_test = x.reshape(-1, 8, 8).astype("uint8"), np.arange(len(y)) % 4 == 0
    np.savez(root / "test.npz", x=x[is_test], y=y[is_test])
    for site, classes in CLASSES.items():
        own = np.isin(y, classes) & ~is_test
        np.savez(root / f"{site}.npz", x=x[own], y=y[own])
    rounds = 3 * len(plan) + 5
    chaos = Federation(root, "chaos", rounds, plan)
    folder = chaos.run(seconds)
    assert sum(chaos.struck[fault] for fault in FAULTS) == len(plan), chaos.struck
    everyone = sorted(CLASSES)
    attendance = [(each.round, each.participants, sorted(each.sites)) for each in folder.metrics]
    assert attendance == [(number + 1, everyone, everyone) for number in range(rounds)]
    # The sites have kept their secrets, so even the bits must be the same.
    assert model_hash(folder.path) == model_hash(Federation(root, "calm", rounds).run(600).path)
    return chaos.struck, fedmix.evaluate(folder.path, root / "test.npz")
