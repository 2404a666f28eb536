"""A user's method, through real coordinators and workers."""

import subprocess
import textwrap

import pytest
import torch

import fedmix
from fedmix_common.errors import ConflictError, InputError
from support.federation import eventually, linear, model_hash, small
from support.processes import SMALL_RUN, command
from support.sites import UNMASKED, join_all, sites_experiment, three_sites

STATEFUL = """
def train(self, model, batches, client):
    client.state["turns"] = client.state.get("turns", torch.zeros(())) + 1
    self.scale = 1 / float(client.state["turns"]) + len(client.name) / 100
    super().train(model, batches, client)
    return {"turns": client.state["turns"]}

def loss(self, model, x, y, client):
    return self.scale * super().loss(model, x, y, client)
"""
COUNTING = """
def aggregate(self, weights, updates, server):
    for u in updates:
        turns = server.state.setdefault(u.client, torch.zeros(()))
        assert turns.add_(1) == u.extras["turns"]
    assert [u.client for u in updates] == sorted(u.client for u in updates)
    return {name: w + updates[0].delta[name] for name, w in weights.items()}
"""


def write_method(folder, body):
    """The body's first line is line 5 of the file."""
    header = "import torch\nimport fedmix\n\nclass Mine(fedmix.Method):\n"
    (folder / "mine.py").write_text(header + textwrap.indent(body.lstrip("\n"), "    "))
    return f"{folder}/mine.py:Mine"


def train(lab, spec, settings=None, name="run", workers=1):
    server = lab.serve(small({"method.name": spec, **(settings or {})}), name)
    for _ in range(workers):
        server.worker(method=spec)
    return server.finished()


def test_a_method_with_no_hooks_is_fedavg(lab):
    fedavg = lab.train(small({"method.name": "fedavg"}), "fedavg")
    assert model_hash(train(lab, write_method(lab.root, "pass")).path) == model_hash(fedavg.path)


@pytest.mark.parametrize("body", [STATEFUL, STATEFUL + COUNTING], ids=["summed", "aggregated"])
def test_state_follows_a_client_between_workers(lab, body):
    spec = write_method(lab.root, body)
    one, three = (train(lab, spec, {"rounds": 6}, str(n), workers=n) for n in (1, 3))
    assert model_hash(one.path) == model_hash(three.path)
    rounds = [metrics.participants for metrics in three.metrics]
    for client, kept in three.checkpoints.newest().clients.items():
        assert kept["state/turns"] == sum(client in cohort for cohort in rounds)


def test_state_survives_a_killed_coordinator(lab):
    spec = write_method(lab.root, STATEFUL + COUNTING)
    words = ["run", *SMALL_RUN, f"--set=method.name={spec}", "--set=rounds=150", "--out=killed"]
    with subprocess.Popen(command(*words, "--workers=1"), cwd=lab.root) as process:
        eventually(lambda: len([*lab.root.glob("killed/checkpoints/round-*")]) > 1, 120)
        process.kill()
    assert not (lab.root / "killed/model.safetensors").exists()
    resumed = train(lab, spec, {"rounds": 150}, "killed", workers=3)
    assert model_hash(resumed.path) == model_hash(train(lab, spec, {"rounds": 150}).path)


def test_a_sites_state_stays_there_and_follows_a_coordinator_that_goes_back(lab):
    spec, data = write_method(lab.root, STATEFUL + COUNTING), three_sites(lab.root)
    for rounds in (8, 10):
        server = lab.serve(sites_experiment({"method.name": spec, "rounds": rounds}))
        join_all(server, data, method=spec, policy=UNMASKED)
        folder = server.finished()
        assert folder.checkpoints.newest().server["west"] == rounds
        assert not folder.checkpoints.newest().clients
        max(folder.path.glob("checkpoints/*")).unlink()  # so the last round is trained again
    assert {name for m in folder.metrics for name in m.tensor_bytes} == {
        "model",
        "update",
        "extras",
        "statistics",
        "scores",
    }


@pytest.mark.parametrize("mark", ["", "@fedmix.replayable"])
@pytest.mark.parametrize(
    "coefficient", ["int(client.name[-1])", "client.class_counts[0] / 5", "self.own"]
)
def test_a_coefficient_that_differs_by_client_is_right(lab, mark, coefficient):
    body = f"""
def prepare_blocks(self, model, blocks, client):
    self.own = int(client.name[-1])
    return blocks

{mark}
def loss(self, model, x, y, client):
    return {coefficient} * torch.nn.functional.cross_entropy(model(x), y)
"""
    spec = write_method(lab.root, body)
    eager = train(lab, spec, {"train.engine": "eager"}, "eager")
    assert model_hash(train(lab, spec).path) == model_hash(eager.path)


def test_options_the_pool_and_messages_reach_a_client(lab):
    body = """
def __init__(self, tau, sizes=()):
    assert (tau, sizes) == (0.5, [1, 2])

def message_for(self, client, server):
    return {"records": server.records[client], "round": server.round}

def train(self, model, batches, client):
    assert client.pool.x.shape == (5, 1, 8, 8) and client.lr == 0.05 * 0.999 ** (client.round - 1)
    assert client.message == {"records": client.class_counts.sum(), "round": client.round}
    optimiser = torch.optim.SGD(model.parameters(), client.lr)
    for x, y in batches:
        optimiser.zero_grad()
        self.loss(model, x, y, client).backward()
        optimiser.step()
"""
    options = {"method.options": {"tau": 1, "sizes": [1, 2]}, "method.options.tau": 0.5}
    folder = train(lab, write_method(lab.root, body), options)
    assert folder.experiment().method.options == {"tau": 0.5, "sizes": [1, 2]}
    fedavg = lab.train(small({"method.name": "fedavg"}), "fedavg")
    torch.testing.assert_close(folder.weights(), fedavg.weights())


LOSS, TRAIN = "def loss(self, model, x, y, client):\n", "def train(self, model, batches, client):\n"
AGGREGATE = "def aggregate(self, weights, updates, server):\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOSS + "    z = model(x)\n    return z @ x[0, 0]", "line 7, in loss: RuntimeError: mat1"),
        (LOSS + "    return client.nmae", "line 6, in loss: AttributeError"),
        (LOSS + "    model(x).sum()", "line 5, in loss: .* not NoneType"),
        (LOSS + "    return model(x)", r"line 5, in loss: .* not shape \(10, 10\)"),
        (LOSS + "    return model(x).sum().detach()", "line 5, in loss: no gradient"),
        (LOSS + "    return model(x).exp().add_(1).sum()", "line 5, in loss: its gradient failed"),
        (LOSS + "    return (", "line 6: .* never closed"),
        (
            "def loss(self, model, x, y): pass",
            r"line 5, in loss: it must take \(self, model, x, y, c",
        ),
        ("x = undefined", "line 5, in Mine: NameError"),
        ("def __init__(self, tau): pass", r"line 5, in __init__: method.options .* 'tau'"),
        (TRAIN + "    client.state['a'] = [1]", "line 5, in train: client.state .* 'a' is a list"),
        (TRAIN + "    return model", "line 5, in train: its result must be a dict"),
        (AGGREGATE + "    return updates[9]", "line 6, in aggregate: IndexError"),
        (AGGREGATE + "    return {'typo': 1.0}", "line 5, in aggregate: it returned 'typo'"),
        (AGGREGATE + "    return {'head.bias': 1.0}", r"line 5, in aggregate: .* not \(10,\)"),
        (AGGREGATE + "    return {n: w / 0 for n, w in weights.items()}", "line 5, .* NaN"),
        ("def local_names(self, model): return ['typo']", "line 5, in local_names: .* 'typo'"),
    ],
)
def test_a_mistake_gives_its_file_and_line(lab, body, message):
    with pytest.raises(InputError, match=rf"mine\.py, {message}"):
        train(lab, write_method(lab.root, body))


def test_a_misspelt_hook_is_pointed_out(lab, caplog):
    train(lab, write_method(lab.root, "def agregate(self): pass"))
    assert "line 5, in agregate: this is no hook. Is it aggregate?" in caplog.text


def test_a_worker_runs_only_the_copy_that_its_owner_names(lab):
    spec = write_method(lab.root, "pass")
    server = lab.serve(small({"method.name": spec}))
    with pytest.raises(InputError, match="--method FILE"):
        server.worker().result()
    (lab.root / "other").mkdir()
    with pytest.raises(InputError, match="not the coordinator's method"):
        server.worker(method=write_method(lab.root / "other", "tau = 1")).result()
    server.worker(method=write_method(lab.root / "other", "pass"))
    assert server.finished().metrics.count() == 2


def test_an_edited_method_does_not_pass_for_the_finished_run(lab):
    spec = write_method(lab.root, "pass")
    train(lab, spec)
    with pytest.raises(ConflictError, match=r"mine\.py:Mine has changed"):
        train(lab, write_method(lab.root, "tau = 1"))


def test_alone_scores_each_clients_own_model(lab):
    settings = {"method.name": "alone", "rounds": 5, "clients_per_round": 5, "train.lr": 0.2}
    server = lab.serve(small(settings | {"model.name": "custom"}), model=linear)
    server.worker(model=linear)
    folder, benchmark = server.finished(), server.plan.benchmark
    last = list(folder.metrics)[-1]
    assert 0.1 < last.accuracy < 0.3 and "update" not in last.tensor_bytes  # 2 classes of 10 each
    own = benchmark.clients["client-3"].take(slice(None))
    assert (
        fedmix.load_model(folder.path, linear, client="client-3")(own.x).argmax(1) == own.y
    ).all()
    with pytest.raises(InputError, match="--client"):
        fedmix.load_model(folder.path, linear)


def test_alone_at_sites_sends_no_weights(lab):
    data = three_sites(lab.root)
    server = lab.serve(sites_experiment({"method.name": "alone"}))
    join_all(server, data)
    folder = server.finished()
    sent = {name for m in folder.metrics for name in m.tensor_bytes}
    assert sent == {"base", "statistics", "update", "scores"}
    assert {m.tensor_bytes["update"] for m in folder.metrics} == {3 * 64}  # the check and the loss
    assert list(folder.metrics)[-1].accuracy > 0.9
    assert fedmix.evaluate(folder.path, data["west"], client="west").accuracy > 0.9
    assert fedmix.evaluate(folder.path, data["west"], client="north").accuracy < 0.1


def test_fine_tuning_at_sites_is_scored_and_leaves_the_model_alone(lab, seeded_sites):
    data, weak = three_sites(lab.root), {"rounds": 1, "train.steps": 1, "train.lr": 0.002}
    weak["model.name"] = "mlp"  # the table model needs a higher rate to be tuned in 20 epochs
    folders = []
    for name, personal in {"plain": {}, "tuned": {"personal.epochs": 20}}.items():
        server = lab.serve(sites_experiment(weak | personal), name)
        join_all(server, data)
        folders.append(server.finished())
    (last,) = folders[1].metrics
    assert last.personal_accuracy > 0.9 > last.accuracy and len(last.personal) == 3
    assert model_hash(folders[0].path) == model_hash(folders[1].path)


def test_a_runs_own_partition_file_gives_the_same_model(lab):
    first = lab.train(small({"partition.records_per_client": None}), "first")
    again = small(
        {"partition.records_per_client": None, "partition.file": str(first.path / "partition.json")}
    )
    assert model_hash(lab.train(again).path) == model_hash(first.path)
