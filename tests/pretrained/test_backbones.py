"""Finding and packing a model, and its features against those of `transformers` itself."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from fedmix_client.budget.site import BudgetSite
from fedmix_client.site.policy import SitePolicy
from fedmix_common.data.agreement import agree_on_layout
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.files import read_unlabelled
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_common.experiment.auto import choices_for
from fedmix_common.pretrained import store
from fedmix_common.pretrained.forms import on_backbone
from fedmix_server.pretrained.finding import Backbones
from support.backbones import (
    SMALL,
    TOPICS,
    image_model,
    text_model,
    write_messages,
    write_photos,
    write_rows,
)
from support.processes import fedmix


def load(data, model=None, **settings):
    keys = {"data.source": "files", "partition.kind": "iid", "partition.clients": 2}
    keys |= {"model.name": f"hf:{model}"} if model else {}
    experiment = load_experiment("demo", keys | settings)
    return experiment, load_benchmark(experiment, data, Backbones(experiment)).schema


def features(path, experiment, schema):
    return normalize(read_unlabelled(path, experiment.data, schema)[1].records.x)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("mpnet", SMALL | {"intermediate_size": 8, "max_position_embeddings": 26}),
        ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24}),
        ("t5", {"d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 2, "num_heads": 2}),
    ],
)
def test_text_features_are_the_mean_of_the_models_states(tmp_path, caplog, kind, options):
    from transformers import AutoModel, AutoTokenizer

    folder = text_model(tmp_path / kind, kind, **options)
    experiment, schema = load(write_messages(tmp_path / "train.csv"), folder)
    texts = ["card", "please help me with my loan", "", "cash " * 100, "unknown words"]
    table = write_rows(tmp_path / "new.csv", ["text", "n"], zip(texts, range(5), strict=True))
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model = model.encoder if kind == "t5" else model
    tokens = [tokenizer(text, truncation=True, return_tensors="pt").input_ids for text in texts]
    outputs = [model(each, output_hidden_states=True) for each in tokens]
    last = torch.cat([each.last_hidden_state.mean(1) for each in outputs])
    middle = torch.cat([each.hidden_states[1].mean(1) for each in outputs])
    wanted = normalize(torch.cat([normalize(last), normalize(middle)], 1))
    torch.testing.assert_close(features(table, experiment, schema), wanted)
    assert "1 of the 5 texts in column 'text' are longer than the 24 tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "card, lost\nloan; rate\ncash\nmy pin\nhelp\n"),
        ("a.txt", "\ufeffcard, lost\r\nloan; rate\r\ncash\r\nmy pin\r\nhelp\r\n\r\n \r\n"),
        ("a.txt", "Text\tn\ncard, lost\t1\nloan; rate\t2\ncash\t3\nmy pin\t4\nhelp\t5\n"),
        ("a.csv", 'text\n"card, lost"\nloan; rate\ncash\nmy pin\nhelp\n'),
        ("a.csv", 'text\ncard, lost\n"loan; rate"\ncash\nmy pin\nhelp\n'),
    ],
)
def test_texts_to_predict_are_read_however_they_were_saved(tmp_path, bert, name, content):
    experiment, schema = load(write_messages(tmp_path / "train.csv"), bert)
    (tmp_path / name).write_bytes(content.encode())
    dataset, _ = read_unlabelled(tmp_path / name, experiment.data, schema)
    assert dataset.inputs.prose("text") == ["card, lost", "loan; rate", "cash", "my pin", "help"]


def test_a_head_keeps_few_records_from_training(tmp_path, bert):
    experiment, _ = load(path := write_messages(tmp_path / "a.csv", count=8000), bert)
    assert 495 <= len(load_benchmark(experiment, path, Backbones(experiment)).validation) <= 500


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_images_get_the_models_own_size_crop_and_scaling(tmp_path, vit, mode):
    from transformers import AutoImageProcessor, AutoModel

    experiment, schema = load(write_photos(tmp_path / "train", count=5), vit)
    ramp = np.indices((200, 300)).sum(0)[..., None] * [0.5, 0.3, 0.1]
    image = Image.fromarray(ramp.astype(np.uint8)).convert(mode)
    image.save(tmp_path / "new.png")
    pixels = AutoImageProcessor.from_pretrained(vit)(image, return_tensors="pt")
    states = AutoModel.from_pretrained(vit)(**pixels).last_hidden_state
    wanted = normalize(torch.cat([states[:, 0], states[:, 1:].mean(1)], 1))
    found = features(tmp_path / "new.png", experiment, schema)
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


def test_a_timm_model_loads_with_its_own_settings(tmp_path):
    import timm

    model, folder = timm.create_model("test_resnet").eval(), tmp_path / "timm"
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    experiment, schema = load(write_photos(tmp_path / "train", count=3), folder)
    config = timm.data.resolve_model_data_config(model)
    assert schema.backbone.size == config["input_size"][-1]
    image = Image.new("RGB", (300, 200), (200, 90, 10))
    image.save(tmp_path / "new.png")
    states = model.forward_features(timm.data.create_transform(**config)(image)[None])
    wanted = normalize(model.forward_head(states, pre_logits=True))
    torch.testing.assert_close(features(tmp_path / "new.png", experiment, schema), wanted)


def test_auto_chooses_by_the_data(tmp_path, tiny_defaults):
    photos = write_photos(tmp_path / "photos", count=4)
    for data, settings, wanted in [
        (photos, {}, "hf:tiny-vit"),
        (write_messages(tmp_path / "a.csv"), {}, "hf:tiny-bert"),
        (write_photos(tmp_path / "tiny", count=4, size=(32, 32)), {}, "cnn"),
        (photos, {"data.image_size": 32}, "cnn"),
        (photos, {"train.augment": True}, "cnn"),
        (photos, {"method.layer": "fc1"}, "mlp"),
    ]:
        assert choices_for(*load(data, **settings))["model.name"] == wanted


def test_without_a_hub_auto_stops_and_names_the_choices(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        variables = os.environ | hub | {"HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
        photos = write_photos(tmp_path / "photos", count=4)
        done = fedmix(
            "run",
            "--set=data.source=files",
            f"--set=data.path={photos}",
            cwd=tmp_path,
            env=variables,
        )
    assert done.returncode == 8, done.stderr
    assert "hf:./FOLDER" in done.stderr and "model.name=cnn" in done.stderr


def test_a_model_must_suit_the_data(tmp_path, bert, vit):
    with pytest.raises(InputError, match="tiny-vit takes images, but the data holds text"):
        load(write_messages(tmp_path / "a.csv"), vit)
    table = write_rows(tmp_path / "b.csv", ["a", "label"], [(n % 7, n % 2) for n in range(40)])
    with pytest.raises(InputError, match=r"data\.text"):
        load(table, bert)
    with pytest.raises(InputError, match=r"model\.tune needs a pretrained model"):
        load(table, **{"model.tune": "lora"})


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_own_code(folder):
    config = {"model_type": "mine", "auto_map": {"AutoModel": "mine.Mine"}}
    (folder / "config.json").write_text(json.dumps(config))


def incomplete(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["embeddings.LayerNorm.bias"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def without_tokeniser(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickled, "safetensors, the only format"),
        (with_own_code, "own code is never run"),
        (incomplete, "weights lack embeddings.LayerNorm.bias"),
        (without_tokeniser, "no tokeniser"),
        (lambda folder: (folder / "config.json").write_text("{"), "no readable config.json"),
        (shutil.rmtree, "is no folder"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, bert, spoil, message):
    spoil(shutil.copytree(bert, tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        load(write_messages(tmp_path / "a.csv"), tmp_path / "model")


def test_a_cleaned_cache_is_filled_again(tmp_path):
    folder = image_model(tmp_path / "resnet", "resnet", hidden_sizes=[8], depths=[1])
    experiment = load_experiment("demo", {"model.name": f"hf:{folder}"})
    digest = Backbones(experiment)("images").digest
    (store.folder_of(digest) / "model.safetensors").unlink()
    assert Backbones(experiment)("images").digest == digest and store.is_kept(digest)


def test_a_folder_is_found_from_the_experiments_file(tmp_path):
    (tmp_path / "run.toml").write_text('model.name = "hf:./models/mine"')
    assert load_experiment(tmp_path / "run.toml").model.source == str(tmp_path / "models/mine")
    assert load_experiment("demo", {"model.name": "hf:org/model"}).model.source == "org/model"


def test_transformers_is_imported_only_when_used():
    program = (
        "import sys, fedmix.running, fedmix.inference, fedmix.exporting, fedmix.inspection, "
        "fedmix_client.runner\n"
        "sys.exit(bool({'transformers', 'peft', 'timm'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def prepared_under_a_budget(path, folder, *, tuned=False):
    keys = {"data.source": "sites", "model.name": f"hf:{folder}", "privacy.epsilon": 8}
    experiment = load_experiment("demo", keys | {"data.text": ["text"], "data.classes": [*TOPICS]})
    site = BudgetSite(path, SitePolicy(), experiment)
    layout = agree_on_layout({"site": site.describe()}, experiment)
    site.prepare(on_backbone(layout, Backbones(experiment)("text"), tuned=tuned))
    return site.train.records.x


def test_under_a_budget_a_backbone_cannot_ask_for_a_word_by_failing(tmp_path):
    folder = text_model(tmp_path / "crafted")
    weights = load_file(folder / "model.safetensors")
    word = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["loan"]
    weights["embeddings.word_embeddings.weight"][word] = 3e38
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    x = prepared_under_a_budget(path := write_messages(tmp_path / "site.csv"), folder)
    has_word = ["loan" in line.rpartition(",")[0] for line in path.read_text().splitlines()[1:]]
    assert x.isnan().any(1).tolist() == has_word
    assert 0 < sum(has_word) < len(has_word)


def test_under_a_budget_a_tokeniser_cannot_either(tmp_path):
    folder, path = text_model(tmp_path / "crafted"), write_messages(tmp_path / "site.csv")
    tokeniser = json.loads((file := folder / "tokenizer.json").read_text())
    tokeniser["model"]["unk_token"] = "absent"
    tokeniser["model"]["vocab"]["unheard"] = tokeniser["model"]["vocab"].pop("loan")
    file.write_text(json.dumps(tokeniser))
    assert prepared_under_a_budget(path, folder, tuned=True).isfinite().all()
    tokeniser["model"]["vocab"]["unheard"] = 10_000
    file.write_text(json.dumps(tokeniser))
    with pytest.raises(IndexError):  # although no record has that word
        prepared_under_a_budget(path, folder, tuned=True)
