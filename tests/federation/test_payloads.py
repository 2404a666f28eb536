"""What a result may carry besides its update, and how much of it."""

import pytest
import torch

from fedmix.report import write_report
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common import limits
from fedmix_common.errors import InputError
from fedmix_common.tensors.codec import layout_of
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import header_of
from support.federation import eventually, linear, small
from support.pages import text_of
from support.puppet import PuppetWorker
from support.sites import sites_experiment, write_site

METHODS = """
import fedmix, torch

class Chatty(fedmix.Method):
    def message_for(self, client, server):
        return {"hint": torch.ones(3)}

    def train(self, model, batches, client):
        client.state["seen"] = torch.ones(100)
        return {"steps": len(batches)}

    def aggregate(self, weights, updates, server):
        return None

class ManyNames(fedmix.Method):
    def train(self, model, batches, client):
        client.state.update({f"{n:0400}": torch.ones(1) for n in range(100)})
"""
ONE = torch.ones(1)


@pytest.fixture
def methods(tmp_path):
    (tmp_path / "methods.py").write_text(METHODS)
    return tmp_path / "methods.py"


def training_site(lab, method):
    """A site that is played by hand, and its first task."""
    experiment = sites_experiment(
        {"partition.clients": 1, "method.name": method, "recipe": "plain"}
    )
    site = Site(write_site(lab.root / "site.npz", [0, 1]), SitePolicy(), experiment)
    puppet = PuppetWorker(lab.serve(experiment).invite, name="odd", site_key="k" * 32)
    puppet.next("welcome")
    puppet.send(description=site.describe().model_dump_json(), marks=site.marks("salt"))
    puppet.next("schema")
    task = puppet.ready(records=100).next("task")
    assert task.kind == pb.Task.TRAIN
    return puppet, task


def is_rejected(caplog, reason):
    words = ("odd, round 1: its update was rejected", reason)
    return eventually(lambda: any(all(w in line for w in words) for line in caplog.messages), 20)


@pytest.mark.parametrize(
    ("aggregates", "more", "reason"),
    [
        (True, [("state", {"0/state/a": ONE})], "'state', which was not asked for"),
        (False, [("extras", {"0/a": ONE})], "it is not an offer to a masked sum"),
        (True, [("model", {"a": ONE})], "'model', which was not asked for"),
        (True, [("gift", {"a": ONE})], "'gift' is no kind of payload"),
        (True, [("extras", {"0/a": ONE * torch.nan})], "'a' holds NaN or infinity"),
        (True, [("extras", {"0/a": ONE * torch.inf})], "'a' holds NaN or infinity"),
        (True, [("extras", {"0/a": ONE})] * 2, "a payload is listed twice"),
    ],
)
def test_a_sites_unsound_payload_is_rejected(lab, caplog, methods, aggregates, more, reason):
    puppet, task = training_site(lab, f"{methods}:Chatty" if aggregates else "fedavg")
    puppet.answer(task, puppet.no_change(), more=more, records=100)
    assert is_rejected(caplog, reason)
    puppet.close()


@pytest.mark.parametrize("name", limits.PAYLOAD_BYTES)
def test_no_memory_is_set_aside_for_a_payload_past_its_limit(lab, caplog, monkeypatch, name):
    puppet, task = training_site(lab, "fedavg")
    monkeypatch.setattr(FlatTensors, "empty", None)
    values = limits.PAYLOAD_BYTES[name] // 4 + 1
    huge = pb.Payload(name=name, tensors=[pb.TensorSpec(name="a", dtype="float32", shape=[values])])
    puppet.send(result=pb.Result(id=task.id, payloads=[huge], records=100))
    assert is_rejected(caplog, f"past the limit of {limits.PAYLOAD_BYTES[name]:,}")
    puppet.close()


def test_extras_past_a_clients_part_of_the_limit_are_not_read(lab, caplog, monkeypatch, methods):
    puppet, task = training_site(lab, f"{methods}:Chatty")
    monkeypatch.setattr(limits, "STATE_BYTES", 100)
    payloads = {"update": puppet.no_change(), "extras": {"0/a": torch.ones(26)}}
    headers = [header_of(name, layout_of(tensors)) for name, tensors in payloads.items()]
    puppet.send(result=pb.Result(id=task.id, payloads=headers, records=100))
    assert is_rejected(caplog, "its extras are past the limit of 100 bytes")
    puppet.close()


def test_a_round_stops_at_the_state_that_would_pass_the_limit(lab, monkeypatch, methods):
    monkeypatch.setattr(limits, "STATE_BYTES", 500)
    with pytest.raises(InputError, match=r"would take 800 bytes, past the limit of 500\. Use"):
        lab.train(small({"method.name": f"{methods}:Chatty"}))


@pytest.mark.parametrize(
    ("limit", "settings"), [("STATE_BYTES", {"aggregate.scaffold": True}), ("MODEL_BYTES", {})]
)
def test_a_model_or_its_controls_past_the_limit_end_the_run_at_once(
    lab, monkeypatch, limit, settings
):
    monkeypatch.setattr(limits, limit, 5000)
    with pytest.raises(InputError, match="past the limit"):
        lab.serve(small({"model.name": "custom", **settings}), model=linear).finished()


def test_the_state_of_many_clients_may_have_more_names_than_fit_a_message(lab, caplog, methods):
    split = {"kind": "iid", "clients": 120, "records_per_client": 2}
    settings = {"partition": split, "clients_per_round": 120, "model.name": "custom"}
    folder = lab.train(small(settings | {"method.name": f"{methods}:ManyNames"}), model=linear)
    assert folder.metrics.count() == 2 and caplog.text.count("Joined as") == 1


def test_the_report_has_words_for_a_methods_payloads_and_for_fine_tuning(lab, methods):
    folder = lab.train(small({"method.name": f"{methods}:Chatty", "personal.epochs": 1}))
    text = text_of(write_report(folder).read_text())
    for words in ("Method's messages", "Method's extras", "Clients' state", "Fine-tuning at"):
        assert words in text
