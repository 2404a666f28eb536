"""Real models from the hub, on parts of real sets."""

import csv
import os
from pathlib import Path

import pytest

import fedmix
from fedmix_common.experiment import load_experiment
from support.backbones import write_rows
from support.deployment import need
from support.sites import join_all

pytestmark = pytest.mark.hub


@pytest.fixture
def data():
    need(os.environ.get("FEDMIX_TEST_DATA"), "FEDMIX_TEST_DATA")
    return Path(os.environ["FEDMIX_TEST_DATA"])


def sites_run(lab, sites, **settings):
    keys = {"data.source": "sites", "partition.clients": len(sites), "rounds": 30} | settings
    server = lab.serve(load_experiment("demo", keys))
    join_all(server, sites)
    server.running.future.result(500)
    return server.folder


def test_messages(lab, data):
    def rows(part, classes):
        with (data / f"banking77/{part}.csv").open(encoding="utf-8", newline="") as file:
            return [row for row in csv.reader(file) if row[1] in classes]

    header = ["text", "category"]
    owned = [["card_arrival", "age_limit"], ["exchange_rate", "change_pin"], ["request_refund"]]
    sites = {
        f"site{n}": write_rows(lab.root / f"{n}.csv", header, rows("train", classes))
        for n, classes in enumerate(owned)
    }
    folder = sites_run(lab, sites)
    backbone = folder.schema().backbone
    assert backbone.name == "sentence-transformers/all-MiniLM-L12-v2"
    assert len(backbone.revision) == 40
    test = write_rows(lab.root / "test.csv", header, rows("test", folder.schema().classes))
    assert fedmix.evaluate(folder.path, test).accuracy > 0.97


@pytest.mark.parametrize(
    ("model", "least"), [("auto", 0.8), ("hf:timm/resnet18.a1_in1k", 0.65)], ids=["auto", "timm"]
)
def test_photos(lab, data, model, least):
    def linked(folder, part, name, count):
        (folder / name).mkdir(parents=True)
        files = sorted((data / "trashnet" / part / name).iterdir())
        for file in files[:: len(files) // count][:count]:
            (folder / name / file.name).symlink_to(file)
        return folder

    classes = ("cardboard", "glass", "metal")
    sites = {name: linked(lab.root / name, "train", name, 50) for name in classes}
    folder = sites_run(lab, sites, **{"model.name": model})
    for name in classes:
        test = linked(lab.root / "test", "test", name, 15)
    assert fedmix.evaluate(folder.path, test).accuracy > least
    fedmix.export(folder.path, lab.root / "model.onnx")
