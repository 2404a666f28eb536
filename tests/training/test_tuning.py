import pytest
import torch
from torch import nn

from fedmix_client.engines import tuning
from fedmix_common.evaluation import logits_of
from fedmix_common.experiment.learning import Train
from fedmix_common.models import resolve_factory
from support.networks import CARRIED, applying
from support.tiny import random_subset, schema_of

EXAMPLE = torch.zeros(1, 3, 32, 32)


@pytest.fixture(scope="module")
def vgg():
    return resolve_factory("vgg")((3, 32, 32), 10)


@pytest.fixture(autouse=True)
def built_for_bf16(monkeypatch):
    monkeypatch.setattr(tuning, "has_bf16_instructions", lambda: True)


def test_auto_is_bf16_only_for_a_heavy_step_on_a_cpu_built_for_it(vgg, monkeypatch):
    assert tuning.choose_precision(Train(), vgg, EXAMPLE) == "bf16"
    assert tuning.choose_precision(Train(batch_size=2), vgg, EXAMPLE) == "fp32"
    assert tuning.choose_precision(Train(precision="fp32"), vgg, EXAMPLE) == "fp32"
    assert tuning.choose_precision(Train(), vgg, EXAMPLE.to("meta")) == "fp32"
    assert tuning.choose_precision(Train(), nn.Sequential(vgg, nn.LayerNorm(10)), EXAMPLE) == "fp32"
    monkeypatch.setattr(tuning, "has_bf16_instructions", lambda: False)
    assert tuning.choose_precision(Train(), vgg, EXAMPLE) == "fp32"


@pytest.mark.parametrize("name", ["mlp", "cnn", "lenet5", "lenet-small"])
def test_small_models_stay_in_fp32(name):
    model = resolve_factory(name)((3, 32, 32), 10)
    assert tuning.choose_precision(Train(), model, EXAMPLE) == "fp32"


def assuming_strides():
    return applying(lambda m, x: x.as_strided(x.shape, (144, 36, 6, 1)))


@pytest.mark.parametrize("make", [CARRIED["relu, pool"], CARRIED["functional"], assuming_strides])
def test_evaluation_gives_the_logits_of_the_usual_layout(make):
    model, share = make(), random_subset(300, (2, 6, 6))
    found = torch.cat(list(logits_of(model, schema_of((2, 6, 6), 3, "image"), share)))
    torch.testing.assert_close(found, model(share.records.x))
