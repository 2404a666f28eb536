import sys

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from fedmix_common.errors import InputError
from fedmix_common.experiment.loading import from_keys
from fedmix_common.models import build_model, mean_shape, resolve_factory
from support.networks import Custom
from support.tiny import schema_of

DIGITS, TEXT = schema_of((1, 8, 8), 10, "image"), schema_of((5,), 7, "text")


def build(settings, schema=DIGITS, factory=None):
    return build_model(from_keys(settings), schema, factory)


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 64, 64), (2, 3, 17)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "cnn-small", "lenet5", "lenet-small", "vgg"])
def test_built_in_models_fit_any_image(name, shape):
    with torch.device("meta"):
        assert resolve_factory(name)(shape, 4)(torch.zeros(2, *shape)).shape == (2, 4)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [("vgg", (3, 32, 32), 10, 3_491_530), ("lenet5", (1, 28, 28), 62, 66_126)],
)
def test_the_papers_models_have_their_sizes(name, shape, classes, count):
    with torch.device("meta"):
        assert (
            sum(own.numel() for own in resolve_factory(name)(shape, classes).parameters()) == count
        )


def test_initial_weights_follow_the_seed_alone_even_when_lazy():
    def first_weight(seed):
        model = build(
            {"seed": seed}, factory=lambda _, n: nn.Sequential(nn.Flatten(), nn.LazyLinear(n))
        )
        return model[1].weight

    before = torch.get_rng_state()
    assert torch.equal(first_weight(1), first_weight(1))
    assert not torch.equal(first_weight(1), first_weight(2))
    assert torch.equal(before, torch.get_rng_state())


def test_a_custom_model_runs_only_when_the_caller_resolves_it(tmp_path):
    file, mark = tmp_path / "net.py", tmp_path / "ran"
    file.write_text(
        f"from torch import nn\nopen({str(mark)!r}, 'w').close()\n"
        "def make(shape, n):\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, n))\n"
    )
    with pytest.raises(InputError, match="--model"):
        build({"model.name": f"{file}:make"})
    assert not mark.exists()
    model = build({"model.name": f"{file}:make"}, factory=resolve_factory(f"{file}:make"))
    assert mark.exists()
    assert model[1].out_features == 10


def test_a_factory_can_come_from_a_module():
    assert resolve_factory("fedmix_common.models.builtin:mlp") is resolve_factory("mlp")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet", "Unknown model"),
        ("absent.py:make", "Cannot import"),
        ("math:make", "no function"),
    ],
)
def test_a_bad_factory_is_named(name, message):
    with pytest.raises(InputError, match=message):
        resolve_factory(name)


@pytest.mark.parametrize(
    ("settings", "schema", "factory", "message"),
    [
        ({"model.name": "cnn"}, schema_of((9,)), None, "mlp for tables"),
        ({"model.name": "lstm"}, DIGITS, None, "does not fit image"),
        ({}, TEXT, None, "Try model.name = lstm"),
        ({"train.augment": True}, schema_of((9,)), None, "train.augment"),
        ({"method.layer": "fc9"}, DIGITS, None, "flatten, fc1, relu1, fc2, relu2, head"),
        ({}, DIGITS, lambda *_: nn.Linear(5, 10), r"does not fit inputs of shape \(1, 8, 8\)"),
        ({}, DIGITS, lambda *_: nn.Linear(8, 10), r"returned \(3, 1, 8, 10\)"),
        ({}, DIGITS, lambda *_: nn.Flatten(), "no parameters"),
        ({}, DIGITS, lambda *_: None, "must return a torch.nn.Module"),
        ({"model.name": "torchvision:resnet19"}, DIGITS, None, "resnet18"),
        ({"model.name": "torchvision:fcn_resnet50"}, DIGITS, None, "no classifier"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(settings, schema, factory, message):
    with pytest.raises(InputError, match=message):
        build(settings, schema, factory)


def test_torchvision_takes_one_channel_and_gives_one_output_in_training():
    with torch.device("meta"):
        model = resolve_factory("torchvision:googlenet")((1, 32, 32), 10)
        assert model.train()(torch.zeros(2, 1, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize(
    ("settings", "schema", "shape"),
    [
        ({}, DIGITS, (1, 8, 8)),
        ({"model.name": "cnn", "method.layer": "relu1"}, DIGITS, (32, 4, 4)),
        ({"model.name": "lstm", "data.source": "shakespeare"}, TEXT, (5, 7)),
        ({"model.name": "lstm", "method.layer": "lstm1"}, TEXT, (5, 256)),
    ],
)
def test_mean_shape(settings, schema, shape):
    assert mean_shape(from_keys(settings), schema, build(settings, schema)) == shape


@pytest.mark.parametrize(("classes", "fresh"), [(10, set()), (4, {"head.weight", "head.bias"})])
def test_weights_load_but_for_a_head_of_another_size(tmp_path, classes, fresh):
    stored = build({"seed": 5}, schema_of((1, 8, 8), classes)).state_dict()
    save_file(stored, tmp_path / "w.safetensors")
    model = build({"model.weights": str(tmp_path / "w.safetensors")})
    wanted = stored | {name: build({}).state_dict()[name] for name in fresh}
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)


def test_tied_weights_load_from_one_name(tmp_path):
    def tied(*_):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    save_model(stored := tied(), path := str(tmp_path / "w.safetensors"))
    model = build({"model.weights": path}, schema_of((2,)), tied)
    assert torch.equal(model[1].weight, stored[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc1.weight": torch.zeros(200, 9)}, r"fc1.weight is \(200, 9\)"),
        ({"head.weight": torch.zeros(4, 9), "head.bias": torch.zeros(4)}, "head.weight is"),
        ({"extra": torch.zeros(1)}, "has no extra"),
        ({"fc2.bias": None}, "fc2.bias is missing"),
        ({"fc2.bias": torch.full((200,), torch.nan)}, "fc2.bias holds NaN"),
    ],
)
def test_any_other_mismatch_of_weights_is_refused(tmp_path, change, message):
    stored = {n: t for n, t in (build({}).state_dict() | change).items() if t is not None}
    save_file(stored, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=message):
        build({"model.weights": str(tmp_path / "w.safetensors")})


@pytest.mark.parametrize(("name", "message"), [("w.bin", "as safetensors"), ("w.pt", "damaged")])
def test_a_damaged_file_of_weights_is_refused(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"PK\x03\x04 an archive")
    with pytest.raises(InputError, match=message):
        build({"model.weights": str(tmp_path / name)})


@pytest.mark.parametrize("name", ["w.pth", "w.pt"])
def test_a_state_dict_loads_even_without_batch_norms_counts(tmp_path, name):
    def make(*_):
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    wanted = make().state_dict()
    torch.save({k: v for k, v in wanted.items() if "tracked" not in k}, tmp_path / name)
    model = build({"model.weights": str(tmp_path / name)}, schema_of((2,)), make)
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nn.Linear(2, 2), "would run code"),
        ({"epoch": 3, "model": nn.Linear(2, 2).state_dict()}, "not a dict of tensors"),
    ],
)
def test_a_pth_file_with_more_than_weights_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pth")
    with pytest.raises(InputError, match=rf"{message}.*state_dict\(\)"):
        build({"model.weights": str(tmp_path / "w.pth")})


@pytest.mark.parametrize(
    ("package", "start", "line"),
    [
        ("json", "", "from ..sizes import WIDTH"),  # an imported package has its name
        ("reexporting", "from .nets.net import make", "from ..sizes import WIDTH"),
        ("absolute", "", "from absolute.sizes import WIDTH"),
        ("unused", "raise ImportError", "WIDTH = 7"),
    ],
)
def test_a_factory_in_a_package_imports_from_it(tmp_path, monkeypatch, package, start, line):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (nets := tmp_path / package / "nets").mkdir(parents=True)
    (nets.parent / "__init__.py").write_text(start)
    (nets.parent / "sizes.py").write_text("WIDTH = 7")
    (nets / "__init__.py").touch()
    (nets / "net.py").write_text(f"{line}\ndef make(shape, n): return WIDTH * n")
    assert resolve_factory(f"{nets / 'net.py'}:make")((1,), 2) == 14


def test_a_lazy_layer_that_never_runs_is_named():
    def make(_, n):
        return Custom(lambda m, x: m.head(x), head=nn.LazyLinear(n), spare=nn.LazyLinear(2))

    with pytest.raises(InputError, match=r"lazy layer.*spare\.weight"):
        build({}, schema_of((2,)), make)
