"""A coordinator that repeats rounds, changes the plan or kills a site cannot overspend it."""

import json
import subprocess

import pytest
import torch

from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_client.worker import work
from fedmix_common.accountant import Steps, epsilon_of
from fedmix_common.data.agreement import SiteDescription, agree_on_layout
from fedmix_common.errors import RefusedError
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.models import build_model
from fedmix_common.storage import state_dir
from fedmix_common.tensors.codec import pack
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import chunks_of, header_of
from support.own_data import sites_experiment
from support.processes import command
from support.puppet import PuppetCoordinator, read_tensors
from support.sites import write_site

pytestmark = pytest.mark.usefixtures("known_secret")
# Updates go without masks, so that the test can measure their noise.
PLAN = {
    **{"privacy.epsilon": 2, "rounds": 4, "data.classes": [0, 1], "model.name": "mlp"},
    **{"recipe": "plain", "aggregate.rule": "median", "train.lr": 1.0, "train.batch_size": 1000},
    **{"train.optimiser": "sgd", "train.momentum": 0.0, "train.weight_decay": 0.0},
}


class Coordinator(PuppetCoordinator):
    def welcome(self, settings=None):
        self.accept()
        self.experiment = sites_experiment(PLAN | (settings or {}))
        keys = json.dumps(self.experiment.resolved())
        self.send(welcome=pb.Welcome(name="site", experiment=keys))
        return next(self.messages)

    def begin(self, settings=None):
        told = SiteDescription.model_validate_json(self.welcome(settings).description)
        schema = agree_on_layout({"site": told}, self.experiment)
        self.send(schema=schema.model_dump_json())
        self.records = next(self.messages).ready.records
        chosen = with_choices(self.experiment, choices_for(self.experiment, schema))
        self.weights = build_model(chosen, schema).state_dict()

    def ask(self, kind, number, request=""):
        model = pack(self.weights)
        self.send(payload=header_of("model", model.layout))
        for chunk in chunks_of(model):
            self.send(chunk=chunk)
        name = pb.TaskId(run="run", round=number)
        task = pb.Task(id=name, kind=kind, clients=["site"], payloads=["model"], request=request)
        self.send(task=task)
        return next(self.messages)

    def noise_of_round(self, number):
        """As measured in the update, or None if the site refuses."""
        if (answer := self.ask(pb.Task.TRAIN, number)).HasField("failure"):
            return None
        assert (answer.result.loss, answer.result.records) == (0, self.records)
        update = read_tensors(answer.result.payloads[0], answer, self.messages)
        values = torch.cat([each.flatten() for each in update.values()])
        return float(values.std()) * self.records / self.experiment.privacy.clip


@pytest.fixture
def coordinator(lab):
    puppet = Coordinator(lab.root / "invite.json")
    write_site(lab.root / "site.npz", [0, 1])
    yield puppet
    puppet.close()


def start_site(lab, **policy):
    rules = SitePolicy(min_sites=1, **policy)
    return lab.start(
        work(
            WorkerPlan(
                lab.root / "invite.json", data=lab.root / "site.npz", device="cpu", policy=rules
            )
        )
    )


def steps_on_disk():
    (file,) = state_dir().glob("ledger/budgets/*.json")
    charges = json.loads(file.read_text())["charges"].values()
    return sum(each["times"] for each in charges if each["what"] == "updates")


def cost_of(noises):
    return epsilon_of([Steps(noise, 1.0, 1) for noise in noises], 1e-5)


def test_repeated_rounds_end_when_the_budget_does(lab, coordinator):
    site, noises = start_site(lab), []
    coordinator.begin()
    while noise := coordinator.noise_of_round(4):
        noises.append(noise)
        assert steps_on_disk() == len(noises) < 10
    assert len(noises) >= 5  # the run's four, and a spare
    assert 1.9 < cost_of(noises) <= 2.02
    coordinator.hang_up()
    with pytest.raises(RefusedError, match="too little left"):
        site.result()


def test_changing_the_plan_on_each_connection_gains_nothing(lab, coordinator):
    site, noises = start_site(lab), []
    looser = {"privacy.epsilon": 100, "privacy.delta": 0.01}
    plans = [{}, looser, looser | {"privacy.clip": 50}, looser | {"seed": 1, "rounds": 2}]
    for plan in plans + [looser | {"rounds": 1}] * 5:
        coordinator.begin(plan)
        noise = coordinator.noise_of_round(coordinator.experiment.rounds)
        coordinator.hang_up()
        if not noise:
            break
        noises.append(noise)
    assert 4 <= len(noises) < 9
    assert cost_of(noises) <= 2.02
    with pytest.raises(RefusedError, match="too little left"):
        site.result()


def test_dropping_the_budget_gets_nothing(lab, coordinator):
    site = start_site(lab, epsilon=2)
    coordinator.begin()
    coordinator.hang_up()
    assert coordinator.welcome({"privacy.epsilon": None}).wants_budget.epsilon == 2
    assert coordinator.ask(pb.Task.TRAIN, 1).HasField("failure")
    coordinator.hang_up()
    with pytest.raises(RefusedError, match="until the run has a privacy budget"):
        site.result()


@pytest.mark.parametrize("kind", ["MEANS", "VALIDATE", "FINE_TUNE", "COMPARE"])
def test_tasks_that_nothing_pays_for_are_refused(lab, coordinator, kind):
    site = start_site(lab)
    coordinator.begin()
    assert "does not cover" in coordinator.ask(kind, 1).failure.message
    coordinator.hang_up()
    with pytest.raises(RefusedError):
        site.result()


def test_scores_have_noise_and_run_out_without_stopping_the_site(lab, coordinator):
    start_site(lab)
    coordinator.begin()
    counts = [coordinator.ask(pb.Task.EVALUATE, 4, "coarse").result.offer.records for _ in range(8)]
    assert len(set(counts[:4])) > 1
    assert counts[5:] == [0] * 3
    assert coordinator.noise_of_round(1)


def test_weights_that_overflow_on_records_draw_no_error(lab, coordinator):
    start_site(lab)
    coordinator.begin()
    coordinator.weights = {name: 1e30 * own for name, own in coordinator.weights.items()}
    assert coordinator.ask(pb.Task.EVALUATE, 4, "fine").result.HasField("offer")
    assert coordinator.noise_of_round(1) is not None


def test_a_site_that_is_killed_has_paid_for_all_that_left(lab, coordinator):
    words = command("client", "--invite", lab.root / "invite.json", "--data", lab.root / "site.npz")
    with subprocess.Popen([*words, "--min-sites=1", "--epsilon=2", "--device=cpu"]) as process:
        try:
            coordinator.begin()
            noises = [coordinator.noise_of_round(number) for number in (1, 2, 3)]
        finally:
            process.kill()
    assert steps_on_disk() == 3
    start_site(lab)
    coordinator.begin({"privacy.epsilon": 8})
    while noise := coordinator.noise_of_round(4):
        noises.append(noise)
    assert cost_of(noises) <= 2.02
