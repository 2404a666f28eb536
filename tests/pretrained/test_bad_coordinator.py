"""A pretrained model reaches a site as data. Nothing in it makes the site fetch or run anything."""

import json
import shutil
import socket

import pytest
import torch

from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.data.backbone import Backbone
from fedmix_common.errors import FedmixError
from fedmix_common.pretrained import store
from fedmix_common.pretrained.forms import on_backbone
from fedmix_common.tensors.codec import pack
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import header_of, messages_of
from support.backbones import write_photos
from support.own_data import sites_experiment
from support.puppet import PuppetCoordinator

PLANTED = b"open(__file__ + '.ran', 'w').close()"


@pytest.fixture
def offer(lab, vit, monkeypatch):
    """Offers a site the tiny model with these changes. Returns its answer, and the site."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.root / "cache"))
    dialled = []

    def refuse(*address, **options):
        dialled.append(address)
        raise OSError("no network")

    # gRPC has sockets of its own, and every other library asks for a name first.
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    puppet = PuppetCoordinator(lab.root / "invite.json")
    photos = write_photos(lab.root / "photos", count=20)
    site = lab.start(work(WorkerPlan(lab.root / "invite.json", data=photos, device="cpu")))

    def offer(config=None, files=None, name="hf:org/model", **spec):
        folder = shutil.copytree(vit, lab.root / "offered")
        values = json.loads((folder / "config.json").read_text()) | (config or {})
        (folder / "config.json").write_text(json.dumps(values))
        facts = {"digest": store.digest_of(folder), "takes": "images", "width": 64, "size": 16}
        backbone = Backbone(name="org/model", **facts).model_copy(update=spec)
        experiment = sites_experiment()
        puppet.accept()
        told = json.dumps(experiment.resolved() | {"model.name": name})
        puppet.send(welcome=pb.Welcome(name="site", experiment=told))
        described = SiteDescription.model_validate_json(next(puppet.messages).description)
        schema = on_backbone(agree({"site": described}, experiment), backbone, tuned=False)
        puppet.send(schema=schema.model_dump_json())
        if (answer := next(puppet.messages)).wants_backbone:
            sent = {file.name: file.read_bytes() for file in folder.iterdir()} | (files or {})
            flat = pack(
                {key: torch.tensor([*each], dtype=torch.uint8) for key, each in sent.items()}
            )
            first = pb.CoordinatorMessage(payload=header_of("backbone", flat.layout))
            for message in messages_of(first, flat):
                puppet._outbox.put(message)
            answer = next(puppet.messages)
        if answer.HasField("failure"):
            puppet.hang_up()
        return answer, site

    yield offer
    puppet.close()
    assert not dialled
    assert not [*lab.root.rglob("*.py"), *lab.root.rglob("*.ran"), *lab.root.rglob("adapter*")]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"name": "hf:/nowhere/model"},
        {"config": {"auto_map": {"AutoModel": "mine.Mine"}}, "files": {"mine.py": PLANTED}},
        {"files": {"../../mine.py": PLANTED}},
        {"files": {"adapter_config.json": b'{"base_model_name_or_path": "org/other"}'}},
        {"config": dict.fromkeys(["attn_implementation", "_attn_implementation"], "org/kernel")},
        {"config": {"_attn_implementation_internal": "org/kernel"}},
        {"config": {"quantization_config": {"quant_method": "mxfp4"}}},
        {"config": {"transformers_weights": "adapter_model.bin"}},
    ],
    ids=str,
)
def test_what_is_not_the_plain_model_is_ignored(offer, changes):
    assert offer(**changes)[0].ready.records


TIMM = {"model_type": "timm_wrapper", "architecture": "test_resnet"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"model_type": "yoso"}}, "own code is never run"),
        ({"config": TIMM | {"architecture": "hf-hub:org/model"}}, "no architecture"),
        ({"config": TIMM | {"model_args": {"checkpoint_path": "a.pth"}}}, "not supported"),
        ({"config": {"hidden_size": 2**20}}, "weights are not there"),
        ({"files": {"model.safetensors": b"other"}}, "hash"),
        ({"digest": "../" * 21 + "a"}, "schema is not valid"),
        ({"width": 63}, "unusable features"),
        ({"takes": "text"}, "malformed"),
    ],
    ids=str,
)
def test_what_cannot_be_ignored_is_refused(offer, changes, message):
    answer, site = offer(**changes)
    assert answer.HasField("failure")
    with pytest.raises(FedmixError, match=message):
        site.result()
