"""Kills, freezes and cuts a real federation at random, and checks that the model does not change.

python tests/processes/chaos.py --runs 4 --faults 26
"""

import argparse
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fedmix_server.storage.run_folder import RunFolder
from support.federation import eventually, model_hash
from support.processes import command, settings_of
from support.relay import Relay

FAULTS = [
    "kill_coordinator",
    "kill_coordinator_in_checkpoint",
    "kill_worker",
    "freeze_worker",
    "add_worker",
    "cut_links",
    "mute_links",
]
ENDLESS = 10**6


def experiment(seed, rounds):
    """Has dropout, noise, momentum and a moving average, so that any lost state shows."""
    values = {"seed": seed, "rounds": rounds, "recipe": "tuned", "means.noise": 0.1}
    values |= {"model.name": f"{Path(__file__).with_name('dropout_model.py')}:make"}
    return settings_of(values | {"clients_per_round": 6, "evaluate_every": 5, "train.lr": 0.01})


class Chaos:
    def __init__(self, root, seed):
        self.folder = RunFolder(root / "run")
        self.struck = Counter()
        self._root, self._seed, self._rng = root, seed, random.Random(seed)
        self._log = (root / "log").open("a")
        self._workers, self._frozen, self._everyone = [], [], []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._relay = Relay(self._address)
        self._serve(ENDLESS)

    def play(self, faults):
        eventually((self._root / "keys" / "invite.json").exists)
        self.add_worker()
        self.add_worker()
        for fault in faults:
            self._wait_for_progress()
            time.sleep(self._rng.uniform(0, 0.1))
            getattr(self, fault)()
            self.struck[fault] += 1
        self._wait_for_progress()
        # Only now is it known how many rounds the faults needed. One more kill lets us set that.
        self._coordinator.kill()
        self._coordinator.wait()
        rounds = self.folder.metrics.count() + 5
        stored = self.folder.path / "experiment.toml"
        stored.write_text(stored.read_text().replace(str(ENDLESS), str(rounds)))
        for worker in self._frozen:
            worker.send_signal(signal.SIGCONT)
        self._serve(rounds)
        codes = [each.wait(120) for each in (self._coordinator, *self._workers, *self._frozen)]
        assert set(codes) == {0}, (codes, (self._root / "log").read_text()[-3000:])
        return rounds

    def kill_coordinator(self):
        self._coordinator.kill()
        self._coordinator.wait()
        self._serve(ENDLESS)

    def kill_coordinator_in_checkpoint(self):
        def is_writing():
            return any(self.folder.path.glob("checkpoints/.*.partial"))

        give_up_at = time.monotonic() + 120
        while time.monotonic() < give_up_at:
            if is_writing():
                self._coordinator.send_signal(signal.SIGSTOP)
                time.sleep(0.05)
                if is_writing():
                    return self.kill_coordinator()
                self._coordinator.send_signal(signal.SIGCONT)
        raise AssertionError("no checkpoint was caught half written")

    def kill_worker(self):
        self._take_worker().kill()

    def freeze_worker(self):
        for worker in self._frozen:  # it wakes with a stale task and a dead connection
            worker.send_signal(signal.SIGCONT)
        self._workers += self._frozen
        self._frozen = [self._take_worker()]
        self._frozen[0].send_signal(signal.SIGSTOP)

    def add_worker(self):
        invite, model = (
            self._root / "keys/invite.json",
            Path(__file__).with_name("dropout_model.py"),
        )
        words = ["--invite", invite, "--server", self._relay.address, "--model", f"{model}:make"]
        self._workers.append(self._start("client", *words))

    def cut_links(self):
        self._relay.cut()

    def mute_links(self):
        self._relay.mute()

    def close(self):
        for process in self._everyone:
            process.kill()
            process.wait()
        self._relay.close()
        self._log.close()

    def _take_worker(self):
        if len(self._workers) < 2:
            self.add_worker()
            return self._workers.pop(0)
        return self._workers.pop(self._rng.randrange(len(self._workers)))

    def _wait_for_progress(self):
        target = self.folder.metrics.count() + 3

        def has_moved():
            assert self._coordinator.poll() is None, (self._root / "log").read_text()[-3000:]
            return self.folder.metrics.count() >= target

        eventually(has_moved, 180)

    def _serve(self, rounds):
        places = ["--out", self.folder.path, "--secrets", self._root / "keys"]
        words = [*experiment(self._seed, rounds), *places, "--listen", self._address]
        self._coordinator = self._start("server", *words)

    def _start(self, *words):
        self._everyone.append(subprocess.Popen(command(*words), stdout=self._log, stderr=self._log))
        return self._everyone[-1]


def survive(root, seed, faults):
    """Return how often each fault struck. Raises unless the run equals an undisturbed one."""
    chaos = Chaos(root, seed)
    try:
        rounds = chaos.play(faults)
    finally:
        chaos.close()
    calm = command("run", *experiment(seed, rounds), "--workers=1", "--out", root / "calm")
    subprocess.run(calm, check=True, capture_output=True)
    assert model_hash(chaos.folder.path) == model_hash(root / "calm")
    assert [metrics.round for metrics in chaos.folder.metrics] == list(range(1, rounds + 1))
    return rounds, chaos.struck


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--faults", type=int, default=26, help="in each run")
    options, total = parser.parse_args(), Counter()
    for seed in range(options.runs):
        with tempfile.TemporaryDirectory() as root:
            faults = random.Random(seed).choices(FAULTS, k=options.faults)
            rounds, struck = survive(Path(root), seed, faults)
        total += struck
        print(f"seed {seed}: {rounds} rounds, the same hash after {dict(struck)}", flush=True)
    print(f"{total.total()} faults: {dict(total)}")
