import pytest

from fedmix_server.pretrained import finding
from support.backbones import image_model, text_model


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("models") / "tiny-bert")


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return image_model(tmp_path_factory.mktemp("models") / "tiny-vit")


@pytest.fixture
def tiny_defaults(monkeypatch, bert, vit):
    """`auto` picks the tiny models, so that no test needs a hub."""
    monkeypatch.setattr(finding, "DEFAULTS", {"text": str(bert), "images": str(vit)})
