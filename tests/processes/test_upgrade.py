"""What the last release stored, made by that release itself and opened by today's code."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine

from fedmix_common.experiment import load_experiment, parse_settings, preset_names
from fedmix_common.experiment.format_1 import from_stored_keys, with_format_1_defaults
from fedmix_server.storage.run_folder import RunFolder
from support.federation import eventually, model_hash

pytestmark = pytest.mark.slow
RELEASE = "6b6c1fa"
SITES = ["east", "north", "west"]
SEEDED_SITE = """
import fedmix.cli, fedmix_client.client_data
fedmix_client.client_data.SiteData.seed = lambda self: None
fedmix.cli.main()
"""


class Version:
    """The command line of one version, in one folder that stands for every machine."""

    def __init__(self, source, root):
        self._root, self.started = root, []
        self.site_program = ("-m", "fedmix")
        packages = [source / part for part in ("", "common", "server", "client")]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}

    def start(self, *words, machine="coordinator", program=("-m", "fedmix")):
        process = subprocess.Popen(
            [sys.executable, "-P", *program, *map(str, words)],
            cwd=self._root,
            env=self._environment | {"XDG_STATE_HOME": str(self._root / "state" / machine)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def run(self, *words, **options):
        return output_of(self.start(*words, **options))


def output_of(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out


@pytest.fixture
def versions(tmp_path, tmp_path_factory, pytestconfig):
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=pytestconfig.rootpath)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    old, new = Version(source, tmp_path), Version(pytestconfig.rootpath, tmp_path)
    where = old.run("import fedmix_server; print(fedmix_server.__file__)", program=["-c"])
    assert Path(where.strip()).is_relative_to(source)
    yield old, new
    for process in old.started + new.started:
        process.kill()


def write_wines(root):
    wines = load_wine()
    header = ",".join([*wines.feature_names, "label"])
    rows = np.column_stack([wines.data, wines.target])
    for n, name in enumerate(SITES):
        np.savetxt(root / f"{name}.csv", rows[n::3], "%g", ",", header=header, comments="")


def federate(version, root, port, rounds, *options, invite=False):
    settings = ["data.source=sites", "partition.clients=3", f"rounds={rounds}"]
    places = ["--out=run", "--secrets=keys", f"--listen=127.0.0.1:{port}"]
    (root / "keys/finished").unlink(missing_ok=True)
    server = version.start("server", *(f"--set={each}" for each in settings), *places)
    if invite:
        eventually((root / "keys/invite.json").exists, 120)
        for name in SITES:
            version.run("invite", "keys", name)
            shutil.copy(root / f"keys/private/invites/{name}.json", root)
    client = ["client", "--threads=1", *options]
    sites = [
        version.start(
            *client,
            f"--invite={name}.json",
            f"--data={name}.csv",
            machine=name,
            program=version.site_program,
        )
        for name in SITES
    ]
    for process in (server, *sites):
        output_of(process)
    scores = [
        {site: (score.accuracy, score.records) for site, score in each.sites.items()}
        for each in RunFolder(root / "run").metrics
    ]
    return RunFolder(root / "run").weights(), scores


def test_a_sites_run_opens_and_goes_on_as_the_release_would_have(versions, tmp_path):
    old, new = versions
    write_wines(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    federate(old, tmp_path, port, 3, invite=True)
    for command in ("evaluate", "predict"):
        wanted = old.run(command, "run", "west.csv")
        assert new.run(command, "run", "west.csv").startswith(wanted.rstrip())
    assert json.loads(new.run("status", "run", "--json"))["state"] == "finished"
    new.run("report", "run")

    for stored in ("run", "state", "keys"):
        shutil.copytree(tmp_path / stored, tmp_path / f"{stored}.kept")
    wanted = federate(old, tmp_path, port, 6)
    for stored in ("run", "state", "keys"):
        shutil.rmtree(tmp_path / stored)
        shutil.copytree(tmp_path / f"{stored}.kept", tmp_path / stored)
    new.site_program = ("-c", SEEDED_SITE)  # the release drew its batches from the seed
    weights, scores = federate(new, tmp_path, port, 6, "--min-sites=1")  # for its single means
    torch.testing.assert_close(weights, wanted[0], rtol=0, atol=1e-5)  # masks round otherwise
    assert scores == wanted[1]
    assert [sorted(scores) for scores in wanted[1]] == [SITES] * 6
    assert len(list(tmp_path.glob("state/*/fedmix/ledger/*"))) == 3  # no site released again

    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "run.kept", tmp_path / "run")
    shutil.rmtree(tmp_path / "state/west")
    line = new.run("identity", "--name=west", machine="west").strip()
    for name in ("east", "north"):
        new.run("identity", "--accept", line, machine=name)
    assert sorted(federate(new, tmp_path, port, 4, "--min-sites=1")[1][-1]) == ["east", "north"]


def test_the_releases_ledgers_and_invites_serve_a_new_run_under_masks(versions, tmp_path):
    old, new = versions
    write_wines(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    federate(old, tmp_path, port, 1, invite=True)
    told = RunFolder(tmp_path / "run").schema()
    shutil.rmtree(tmp_path / "run")
    federate(new, tmp_path, port, 2, "--min-records=0")
    summed = RunFolder(tmp_path / "run").schema()
    shifts = (np.array(summed.mean) - told.mean) / told.std
    assert 0 < abs(shifts).max() < 0.06 and summed.std == pytest.approx(told.std, rel=0.06)
    assert len(list(tmp_path.glob("state/*/fedmix/ledger/*"))) == 3


def test_what_the_release_spent_on_means_counts_against_a_budget(versions, tmp_path):
    old, new = versions
    write_wines(tmp_path)
    site = (
        "from fedmix_client.site.policy import SitePolicy\n"
        "from fedmix_client.site.site import Site\n"
        "from fedmix_common.experiment import load_experiment\n"
        "keys = {'data.source': 'sites', 'data.bounds': [0, 2000], 'data.classes': [0, 1, 2]}\n"
        "Site('west.csv', SitePolicy(epsilon=2), load_experiment('demo', keys)).release()"
    )
    old.run(site, program=["-c"])
    inspect = ["inspect", "--data=west.csv", "--set=rounds=3"]
    assert "Spent so far: epsilon 2.0" in new.run(*inspect, "--epsilon=4")
    assert "too little left" in new.start(*inspect, "--epsilon=2").communicate(timeout=300)[1]


FROZEN = """
from torch import nn

def make(shape, classes):
    body = nn.Linear(64, 16).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.Tanh(), nn.Linear(16, classes))
"""


@pytest.mark.parametrize("setting", ["model.name=frozen.py:make", "aggregate.scaffold=true"])
def test_a_benchmark_goes_on_as_the_release_would_have(versions, tmp_path, setting):
    old, new = versions
    (tmp_path / "frozen.py").write_text(FROZEN)
    words = ["run", "--workers=1", f"--set={setting}", "--set=clients_per_round=3"]
    old.run(*words, "--set=rounds=2", "--out=old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    old.run(*words, "--set=rounds=5", "--out=old")
    new.run(*words, "--set=rounds=5", "--out=new")
    assert model_hash(tmp_path / "new") == model_hash(tmp_path / "old")
    kept = [list(RunFolder(tmp_path / name).metrics)[:2] for name in ("old", "new")]
    assert kept[0] == kept[1]  # with their times, so it did not start again


def test_workers_and_coordinators_of_two_versions_say_so(versions, tmp_path):
    for keys, (serving, working) in {"a": versions, "b": versions[::-1]}.items():
        serving.start("server", f"--out=run-{keys}", f"--secrets={keys}", "--listen=127.0.0.1:0")
        eventually((tmp_path / keys / "invite.json").exists, 120)
        worker = working.start("client", f"--invite={keys}/invite.json")
        assert "does not speak this version of fedmix" in worker.communicate(timeout=120)[1]
        assert worker.returncode == 2


def test_a_sweep_goes_on_under_its_stored_defaults(versions, tmp_path):
    old, new = versions
    write_wines(tmp_path)
    (tmp_path / "sweep.toml").write_text(
        'methods = ["fedmix"]\n[set]\nrounds = 2\npartition = { kind = "iid", clients = 2 }\n'
        'data = { source = "files", path = "west.csv" }'
    )
    old.run("sweep", "sweep.toml", "--out=sweep")
    new.run("sweep", "sweep.toml", "--out=sweep", "--set=seeds=[0, 1]", "--set=rounds=3")
    for seed in (0, 1):
        folder = RunFolder(tmp_path / f"sweep/fedmix/seed-{seed}")
        assert (folder.experiment().train.lr, folder.metrics.count()) == (0.05, 3)


def test_every_command_can_be_read_as_the_release_read_it(versions):
    additions = [
        *([], ["recipe=tuned"], ["method.name=fedavg"], ["train.momentum=0.5"]),
        *(["means.cutoff=0"], ["means.group_size=20"], ["data.source=files"]),
        *(["data.source=sites"], ["data.source=sites", "aggregate.rule=median"]),
    ]
    commands = [(preset, more) for preset in preset_names() for more in additions]
    program = (
        "import json; from fedmix_common.experiment import *; print(json.dumps(["
        f"load_experiment(p, parse_settings(more)).resolved() for p, more in {commands!r}]))"
    )
    stored = json.loads(versions[0].run(program, program=["-c"]))
    for (preset, more), wanted in zip(commands, stored, strict=True):
        former = with_format_1_defaults(load_experiment(preset, parse_settings(more)))
        assert former.resolved() == from_stored_keys(wanted).resolved(), (preset, more)
