"""Heads and LoRA under a budget."""

import pytest
import torch

from fedmix_common.experiment import load_experiment
from support.backbones import TOPICS, write_messages, write_photos
from support.sites import join_all

LORA = {"model.tune": "lora", "rounds": 1, "train.steps": 2, "train.batch_size": 8}


def adapters_moved(folder):
    return [own.any() for name, own in folder.weights().items() if "lora_B" in name]


def test_sites_train_a_head_and_then_adapters_within_one_budget(lab, bert):
    data = {
        topic: write_messages(lab.root / f"{topic}.csv", [topic], 150, seed)
        for seed, topic in enumerate(TOPICS)
    }
    keys = {"data.source": "sites", "partition.clients": 3, "model.name": f"hf:{bert}"}
    server = lab.serve(load_experiment("demo", keys | LORA | {"privacy.epsilon": 8.0}))
    workers = join_all(server, data)
    folder = server.finished()
    for worker in workers:
        worker.result()
    assert folder.head.experiment().privacy.share == 0.5
    assert folder.head.delivered_metrics().accuracy > 0.7
    assert torch.stack(adapters_moved(folder)).all()


@pytest.mark.parametrize("tune", ["lora", "all"])
def test_a_benchmark_tunes_an_image_model(lab, vit, tune):
    path = write_photos(lab.root / "photos", count=60)
    keys = {"data.source": "files", "data.path": str(path), "model.name": f"hf:{vit}"}
    keys |= {"partition.kind": "iid", "partition.clients": 2, "privacy.epsilon": 8.0}
    server = lab.serve(load_experiment("demo", keys | LORA | {"model.tune": tune}))
    server.worker(benchmark_data=path)
    folder = server.finished()
    assert folder.delivered_metrics().accuracy > 0.7
    assert not folder.weights()["head.linear.weight"].equal(folder.head.weights()["linear.weight"])
