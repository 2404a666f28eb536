"""A site does not trust its coordinator."""

import json

import pytest
import torch

from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_client.worker import work
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.errors import FedmixError, InputError, RefusedError
from fedmix_common.wire import fedmix_pb2 as pb
from support.puppet import PuppetCoordinator, read_tensors
from support.sites import UNMASKED, sites_experiment, write_site


@pytest.fixture
def coordinator(lab):
    puppet = PuppetCoordinator(lab.root / "invite.json")
    yield puppet
    puppet.close()


def start_site(lab, policy):
    data = write_site(lab.root / "site.npz", [0, 1])
    plan = WorkerPlan(lab.root / "invite.json", data=data, device="cpu", policy=policy)
    return lab.start(work(plan))


@pytest.fixture
def site(lab, coordinator):
    return start_site(lab, SitePolicy())


@pytest.fixture
def unmasked_site(lab, coordinator):
    return start_site(lab, UNMASKED)


def welcome(coordinator, settings):
    kind = "groups" if "means.group_size" in settings else "centres"
    coordinator.accept()
    experiment = json.dumps(sites_experiment({"means.kind": kind}).resolved() | settings)
    coordinator.send(welcome=pb.Welcome(name="site", experiment=experiment))
    return next(coordinator.messages)


def get_ready(coordinator, settings):
    description = SiteDescription.model_validate_json(welcome(coordinator, settings).description)
    coordinator.send(schema=agree({"site": description}, sites_experiment()).model_dump_json())
    return next(coordinator.messages).ready


def ask_for_means(coordinator, round_number=1):
    task = pb.Task(id=pb.TaskId(round=round_number), kind=pb.Task.MEANS, clients=["site"])
    coordinator.send(task=task)
    answer = next(coordinator.messages)
    return read_tensors(answer.result.payloads[0], answer, coordinator.messages)


@pytest.mark.parametrize("spec", ["{folder}/planted.py:make", "planted:make"])
def test_it_imports_no_code_that_the_coordinator_names(lab, coordinator, site, monkeypatch, spec):
    monkeypatch.syspath_prepend(lab.root)
    (lab.root / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    assert welcome(coordinator, {"model.name": spec.format(folder=lab.root)}).HasField("failure")
    coordinator.hang_up()
    with pytest.raises(InputError, match="--model"):
        site.result()
    assert not (lab.root / "planted.py.ran").exists()


def test_it_opens_no_path_that_the_coordinator_names(lab, coordinator, site):
    (lab.root / "junk").write_text("Reading this as records or weights would fail.")
    paths = dict.fromkeys(("data.path", "model.weights"), str(lab.root / "junk"))
    assert get_ready(coordinator, paths).records == 140


def test_it_stays_a_site_whatever_the_coordinator_says(coordinator, site):
    settings = {"data.source": "digits", "sites.quorum": 1}
    assert welcome(coordinator, settings).HasField("failure")
    coordinator.hang_up()
    with pytest.raises(RefusedError, match="--data"):
        site.result()


@pytest.mark.parametrize("grouping", ["random", "class"])
def test_its_floor_cannot_be_lowered(coordinator, unmasked_site, grouping):
    settings = {"means.group_size": 1, "means.grouping": grouping, "stopping.holdout": 0}
    ready = get_ready(coordinator, settings)
    assert 0 < len(ask_for_means(coordinator)["x"]) <= ready.records // 10


def test_it_never_makes_a_second_release(coordinator, unmasked_site):
    get_ready(coordinator, {"means.group_size": 20})
    release = ask_for_means(coordinator)
    torch.testing.assert_close(ask_for_means(coordinator, 2), release, rtol=0, atol=0)
    coordinator.hang_up()
    get_ready(coordinator, {"means.group_size": 21, "seed": 5, "data.holdout": 0.21})
    torch.testing.assert_close(ask_for_means(coordinator), release, rtol=0, atol=0)


def test_it_sets_no_memory_aside_for_an_absurd_model(coordinator, site):
    coordinator.accept()
    huge = [pb.TensorSpec(name=str(n), dtype="float32", shape=[2**30]) for n in range(100)]
    coordinator.send(payload=pb.Payload(name="model", tensors=huge))
    with pytest.raises(FedmixError, match="past the limit"):
        site.result()


def test_it_is_not_downgraded_when_it_reconnects(coordinator, site):
    get_ready(coordinator, {})
    coordinator.hang_up()
    assert "--min-sites 1" in welcome(coordinator, {"aggregate.clip": 9.0}).failure.message
    coordinator.hang_up()
    with pytest.raises(RefusedError, match=r"aggregate\.clip"):
        site.result()


@pytest.mark.parametrize("kind", [pb.Task.MEANS, pb.Task.UPLOAD, pb.Task.OPEN])
def test_it_gives_no_value_or_seed_out_of_turn(coordinator, site, kind):
    get_ready(coordinator, {})
    coordinator.send(task=pb.Task(kind=kind, clients=["site"], roster=pb.Roster(attempt=1)))
    answer = next(coordinator.messages)
    assert answer.HasField("failure") and not answer.chunk


def test_it_uploads_nothing_for_a_roster_of_itself(coordinator, site):
    get_ready(coordinator, {})
    coordinator.send(task=pb.Task(kind=pb.Task.MEAN_SUMS, clients=["site"], request="420"))
    answer = next(coordinator.messages)
    assert answer.result.offer.records and not (answer.result.payloads or answer.chunk)
    roster = pb.Roster(attempt=1, members={"site": answer.result.offer})
    coordinator.send(task=pb.Task(kind=pb.Task.UPLOAD, clients=["site"], roster=roster))
    assert "would sum only 1 site" in next(coordinator.messages).failure.message
