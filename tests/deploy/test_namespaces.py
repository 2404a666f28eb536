"""A coordinator and three sites, each on a network stack of its own."""

import csv
import json
import os
import shutil
from contextlib import ExitStack

import pytest

import fedmix
from support.backbones import TOPICS, text_model, write_messages
from support.deployment import (
    FEDMIX,
    SITE_CLASSES,
    inside,
    network_namespace,
    read_metrics,
    run,
    started,
    wait_until,
    write_digit_tables,
)

pytestmark = pytest.mark.netns

COORDINATOR = "192.0.2.1"
TRAINING = {"rounds": 30, "data.label": "label"}


def configure(namespace, *commands):
    run(*inside(namespace), "ip", "-batch", "-", input="\n".join(commands))


def make_network(stack):
    """Joins the sites to a bridge in the coordinator's namespace. Nothing leads anywhere else."""
    hub = stack.enter_context(network_namespace())
    configure(
        hub, "link add lan type bridge", f"addr add {COORDINATOR}/24 dev lan", "link set lan up"
    )
    sites = {name: stack.enter_context(network_namespace()) for name in SITE_CLASSES}
    for number, (name, site) in enumerate(sites.items(), 2):
        configure(
            hub,
            f"link add {name} type veth peer name eth0 netns {site}",
            f"link set {name} master lan up",
        )
        configure(site, f"addr add 192.0.2.{number}/24 dev eth0", "link set eth0 up")
    return hub, sites


def accuracy_on(table, run_folder):
    with table.open() as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    guesses = [row.prediction for row in fedmix.predict(run_folder, table)]
    return sum(map(str.__eq__, guesses, labels)) / len(labels)


def test_the_shared_model_beats_every_sites_own(tmp_path):
    tables, shared, secrets = write_digit_tables(tmp_path), tmp_path / "shared", tmp_path / "keys"
    settings = TRAINING | {"data.source": "sites", "partition.clients": 3}
    with ExitStack() as stack:
        hub, sites = make_network(stack)
        server = [*inside(hub), *FEDMIX, "server", "--advertise", COORDINATOR, "--out", shared]
        server += ["--secrets", secrets, *(f"--set={key}={settings[key]}" for key in settings)]
        processes = [stack.enter_context(started(*server))]
        wait_until((secrets / "invite.json").exists, "the coordinator")
        for name, site in sites.items():
            run(*FEDMIX, "invite", shared, name, "--secrets", secrets)
            invite = secrets / f"private/invites/{name}.json"
            assert json.loads(invite.read_text())["tls"]
            client = [*inside(site), *FEDMIX, "client", "--invite", invite, "--data", tables[name]]
            own_state = os.environ | {"XDG_STATE_HOME": str(tmp_path / name)}
            processes.append(stack.enter_context(started(*client, env=own_state)))

        assert [process.wait(400) for process in reversed(processes)] == [0] * 4

    metrics = read_metrics(shared)
    assert [set(line["participants"]) for line in metrics] == [set(sites)] * TRAINING["rounds"]
    alone = TRAINING | {"method.name": "fedavg", "partition.kind": "iid", "partition.clients": 1}
    own = {}
    for name in sites:
        experiment = fedmix.load_experiment(
            "demo", alone | {"data.source": "files", "data.path": tables[name]}
        )
        result = fedmix.run(experiment, out=tmp_path / f"{name}-alone")
        assert result.accuracy > 0.9, "a site's own model must be a fair rival on its own classes"
        own[name] = accuracy_on(tables["test"], result.folder)
    together = accuracy_on(tables["test"], shared)
    print(f"shared model: {together:.1%}; own models: {own}")
    assert together > max(own.values()) + 0.2


def test_sites_get_a_pretrained_model_from_the_coordinator_alone(tmp_path):
    model, out, secrets = text_model(tmp_path / "model"), tmp_path / "run", tmp_path / "keys"
    settings = {"data.source": "sites", "partition.clients": 3, "rounds": 12}
    settings["model.name"] = f"hf:{model}"
    with ExitStack() as stack:
        hub, sites = make_network(stack)
        server = [*inside(hub), *FEDMIX, "server", "--advertise", COORDINATOR, "--out", out]
        server += ["--secrets", secrets, *(f"--set={key}={settings[key]}" for key in settings)]
        processes = [stack.enter_context(started(*server))]
        wait_until((secrets / "invite.json").exists, "the coordinator")
        shutil.rmtree(model)
        for (name, site), topic in zip(sites.items(), TOPICS, strict=True):
            data = write_messages(tmp_path / f"{name}.csv", [topic], 150)
            client = [*FEDMIX, "client", "--invite", secrets / "invite.json", "--data", data]
            homes = dict.fromkeys(["XDG_STATE_HOME", "XDG_CACHE_HOME"], str(tmp_path / name))
            words = [*inside(site), *client, "--name", name, "--min-records", "0"]
            processes.append(stack.enter_context(started(*words, env=os.environ | homes)))

        assert [process.wait(400) for process in reversed(processes)] == [0] * 4

    metrics = read_metrics(out)
    assert metrics[-1]["accuracy"] > 0.9
    size = (out / "backbone/model.safetensors").stat().st_size
    assert 3 * size < sum(line["tensor_bytes"].get("backbone", 0) for line in metrics) < 4 * size
