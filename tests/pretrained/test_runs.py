"""Whole runs on pretrained models, and what can be done with their folders."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

import fedmix
from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import StorageError
from fedmix_common.experiment import load_experiment
from support.backbones import (
    COLOURS,
    TOPICS,
    image_model,
    messages,
    write_messages,
    write_photos,
    write_rows,
)
from support.sites import join_all

SITES = {"data.source": "sites", "partition.clients": 3, "rounds": 12}


def on_files(path, model, **settings):
    keys = {"data.source": "files", "data.path": str(path), "model.name": f"hf:{model}"}
    keys |= {"partition.kind": "iid", "partition.clients": 2, "rounds": 4}
    return load_experiment("demo", keys | settings)


def train(lab, experiment, name="run"):
    server = lab.serve(experiment, name)
    server.worker(benchmark_data=lab.root / experiment.data.path)
    return server.finished()


def sites_run(lab, data, name="run", policy=None, **settings):
    server = lab.serve(load_experiment("demo", SITES | settings), name)
    workers = join_all(server, data, **({"policy": policy} if policy else {}))
    folder = server.finished()
    for worker in workers:
        worker.result()
    return folder


def text_sites(folder):
    return {
        topic: write_messages(folder / f"{topic}.csv", [topic], 150, seed)
        for seed, topic in enumerate(TOPICS)
    }


def photo_sites(folder):
    return {colour: write_photos(folder / colour, [colour], 80) for colour in COLOURS}


def probabilities(folder, path):
    return np.array([[*row.probabilities.values()] for row in fedmix.predict(folder.path, path)])


@pytest.mark.parametrize("kind", ["text", "photos"])
def test_sites_with_no_class_in_common_learn_all(lab, tiny_defaults, caplog, kind):
    if kind == "text":
        data, test = text_sites(lab.root), write_messages(lab.root / "test.csv", seed=9)
    else:
        data, test = photo_sites(lab.root), write_photos(lab.root / "test", count=10, seed=9)
    folder = sites_run(lab, data)
    assert "The model that suits this data is hf:tiny-" in caplog.text
    assert folder.weights().keys() == {"linear.weight", "linear.bias"}
    assert fedmix.evaluate(folder.path, test).accuracy > 0.9
    assert [bool(each.tensor_bytes.get("pool")) for each in folder.metrics][:2] == [True, False]


def test_features_outlast_the_worker_and_the_folder_needs_nothing_else(
    lab, bert, caplog, monkeypatch
):
    model, data = shutil.copytree(bert, lab.root / "model"), text_sites(lab.root)
    settings = {"model.name": f"hf:{model}", "rounds": 2}
    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.root / "cache"))
    sites_run(lab, data, **settings)
    assert caplog.text.count("Computing features") == 3
    shutil.rmtree(model)
    folder = sites_run(lab, data, **settings | {"rounds": 3})
    assert folder.metrics.count() == 3 and caplog.text.count("Computing features") == 3

    before = probabilities(folder, data["card"])
    shutil.rmtree(lab.root / "cache")
    assert np.array_equal(probabilities(folder, data["card"]), before)
    shutil.rmtree(lab.root / "cache")
    (folder.path / "backbone/config.json").write_text("{}")
    with pytest.raises(StorageError, match="backbone is missing or damaged"):
        fedmix.predict(folder.path, data["card"])


def test_another_model_gets_new_means_only_with_consent(lab, vit, caplog):
    data = photo_sites(lab.root)
    sites_run(lab, data, "pixels", **{"model.name": "mlp", "rounds": 1, "data.image_size": 8})
    settings = {"model.name": f"hf:{vit}", "rounds": 1}
    (refused,) = sites_run(lab, data, "refused", **settings).metrics
    assert "pool" not in refused.tensor_bytes and "--allow-new-release" in caplog.text
    (allowed,) = sites_run(
        lab, data, "allowed", SitePolicy(allow_new_release=True), **settings
    ).metrics
    assert allowed.tensor_bytes["pool"]


def mixed_table(path, count=400, seed=0):
    """The label needs both the text and the number."""
    rng = np.random.default_rng(seed)
    rows = []
    for text, topic in messages(["card", "loan"], count, seed):
        amount = round(rng.choice([100, 900]) + rng.normal(0, 50), 1)
        rows.append((rng.choice(["web", "app"]), text, amount, f"{topic}-{amount > 500}"))
    return write_rows(path, ["channel", "note", "amount", "label"], rows)


def test_text_counts_beside_a_tables_columns(lab, bert):
    folder = train(lab, on_files(mixed_table(lab.root / "train.csv"), bert, rounds=15))
    test = mixed_table(lab.root / "test.csv", 50, seed=1)
    assert fedmix.evaluate(folder.path, test).accuracy > 0.9

    fedmix.export(folder.path, lab.root / "model.onnx")
    session = onnxruntime.InferenceSession(lab.root / "model.onnx")
    facts = session.get_modelmeta().custom_metadata_map
    assert json.loads(facts["text_columns"]) == ["note"]
    channel, note, amount, _ = test.read_text().splitlines()[1].split(",")
    ids = Tokenizer.from_str(facts["tokenizer"]).encode(note).ids
    feed = {
        "inputs": np.array([[amount]], np.float32),
        "categories": np.array([[channel]], object),
        "tokens": np.array([[ids + [-1] * (24 - len(ids))]]),
    }
    assert np.allclose(session.run(None, feed)[0][0], probabilities(folder, test)[0], atol=1e-4)


def test_a_number_is_predicted_from_text(lab, bert):
    rows = [(text, 100 + 50 * list(TOPICS).index(topic)) for text, topic in messages(TOPICS, 300)]
    path = write_rows(lab.root / "train.csv", ["text", "cost"], rows)
    folder = train(lab, on_files(path, bert, rounds=25, **{"data.task": "regression"}))
    assert folder.delivered_metrics().r2 > 0.8


@pytest.mark.parametrize("tune", ["head", "lora", "all"])
@pytest.mark.parametrize("kind", ["text", "photos"])
def test_every_way_to_use_a_model_agrees(lab, bert, kind, tune):
    if kind == "text":
        model, data = bert, write_messages(lab.root / "train.csv")
        new, given = lab.root / "new.txt", "my card is lost, please help"
        new.write_text(f"{given}\ncash\n")
    else:
        model = image_model(lab.root / "resnet", "resnet", hidden_sizes=[8], depths=[1])
        data = write_photos(lab.root / "train", count=15)
        new = given = str(data / "red/0.png")
    settings = {"model.tune": tune, "rounds": 2} | ({} if tune == "head" else {"train.lr": 0.01})
    folder = train(lab, on_files(data, model, **settings))
    wanted = probabilities(folder, new)

    loaded = fedmix.load_model(folder.path)
    found = loaded(loaded.read_inputs(new)).softmax(1).detach()
    assert np.allclose(found, wanted, atol=1e-5)
    if tune != "all":
        fedmix.export(folder.path, lab.root / "model.onnx")  # it checks its own answers

    fedmix.export(folder.path, saved := lab.root / "saved")
    (recipe,) = re.findall(r"```python\n(.*)```", (saved / "README.md").read_text(), re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(saved)
        assert "fedmix" not in recipe
        exec(recipe, names := {})
        assert np.allclose([*names["predict"](given).values()], wanted[0], atol=1e-4)

    before, after = (
        load_file(each / "model.safetensors") for each in (folder.path / "backbone", saved)
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert bool(changed) == (tune != "head")
    assert not any("running" in name or "tracked" in name for name in changed)
    if tune == "lora":
        assert all(before[name].dim() > 1 and "embeddings" not in name for name in changed)
        assert all("lora_" in name or name.startswith("head.") for name in folder.weights())


def test_sites_tune_after_the_head_and_can_resume(lab, tiny_defaults):
    data, settings = text_sites(lab.root), {"model.tune": "lora", "rounds": 1}
    folder = sites_run(lab, data, **settings)
    head_rounds = folder.head.metrics.count()
    assert folder.delivered_metrics().accuracy > 0.9
    assert sites_run(lab, data, **settings | {"rounds": 2}).metrics.count() == 2
    assert folder.head.metrics.count() == head_rounds


@pytest.mark.slow
def test_the_head_and_the_tuning_share_a_sites_budget(lab, tiny_defaults, known_secret, caplog):
    settings = {"model.tune": "lora", "rounds": 2, "train.steps": 1}
    folder = sites_run(lab, text_sites(lab.root), policy=SitePolicy(epsilon=10), **settings)
    assert [each.experiment().privacy.epsilon for each in (folder.head, folder)] == [10, 10]
    spent = re.findall(r"has spent epsilon ([\d.]+) of 10", caplog.text)
    assert [8 < float(each) <= 10 for each in spent] == [True] * 3
    assert lab.serve(load_experiment("demo", SITES | settings)).finished().metrics.count() == 2


def test_one_command_tunes_with_workers_of_its_own(tmp_path, bert):
    settings = [f"model.name=hf:{bert}", "model.tune=lora", "rounds=1", "partition.clients=3"]
    settings += ["data.source=files", f"data.path={write_messages(tmp_path / 'a.csv')}"]
    words = ["run", "--workers=1", "--out=run"]
    command = [sys.executable, "-m", "fedmix", *words, *(f"--set={each}" for each in settings)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("has joined") == 2, "one worker, for the head and for tuning"
    assert (tmp_path / "run/report.html").exists()
