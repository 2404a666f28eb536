"""A site does not trust its coordinator."""

import json

import pytest
import torch

from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.errors import FedmixError, InputError, RefusedError
from fedmix_common.wire import fedmix_pb2 as pb
from support.puppet import PuppetCoordinator, read_tensors
from support.sites import sites_experiment, write_site


@pytest.fixture
def coordinator(lab):
    puppet = PuppetCoordinator(lab.root / "invite.json")
    yield puppet
    puppet.close()


@pytest.fixture
def site(lab, coordinator):
    data = write_site(lab.root / "site.npz", [0, 1])
    return lab.start(work(WorkerPlan(lab.root / "invite.json", data=data, device="cpu")))


def welcome(coordinator, settings):
    coordinator.accept()
    experiment = json.dumps(sites_experiment().resolved() | settings)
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
def test_its_floor_cannot_be_lowered(coordinator, site, grouping):
    settings = {"means.group_size": 1, "means.grouping": grouping, "stopping.holdout": 0}
    ready = get_ready(coordinator, settings)
    assert 0 < len(ask_for_means(coordinator)["x"]) <= ready.records // 10


def test_it_never_makes_a_second_release(coordinator, site):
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
