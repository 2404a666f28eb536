import csv
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedmix
from fedmix_common.data.schema import PIXEL_BOUNDS, Column, DataSchema
from fedmix_common.data.windows import SYMBOLS, WINDOW
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_common.models import build_model
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder

TWO = ("no", "yes")
VECTORS = DataSchema(kind="array", input_shape=(3,), classes=TWO, mean=(1, 2, 3), std=(3, 2, 1))
PHOTOS = DataSchema(
    kind="image",
    input_shape=(3, 6, 4),
    classes=TWO,
    mean=(90, 120, 150),
    std=(40, 50, 60),
    bounds=PIXEL_BOUNDS,
)


def table(*columns, **changes):
    mean = [value for c in columns for value in ([0.25] * c.width if c.categories else [50])]
    std = [value / 2 for value in mean]
    quantiles = [np.linspace(0, 100, 49).tolist() if value == 50 else () for value in mean]
    fields = {"kind": "array", "classes": TWO, "label": "result", "clip": 4}
    fields |= {"quantiles": quantiles, "records": 500} | changes
    return DataSchema(input_shape=(len(mean),), columns=columns, mean=mean, std=std, **fields)


MIXED = (
    Column(name="ward", categories=("east", "west")),
    Column(name="dose"),
    Column(name="sex", categories=("F", "M", "other")),
    Column(name="age"),
)


def finished_run(path, schema, name="mlp", factory=None, settings=None):
    folder = RunFolder(path / "run")
    keys = {"data.source": "sites", "model.name": name} | (settings or {})
    experiment = load_experiment("demo", keys)
    with folder.opened(experiment, ""):
        folder.update(state="finished", data_schema=schema)
    random = torch.Generator().manual_seed(0)
    model = build_model(experiment, schema, factory)
    for parameter in model.parameters():  # some layers start at zero
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=random)
    safetensors.torch.save_file(model.state_dict(), folder.path / "model.safetensors")
    return folder.path


def exported(run, model=None):
    fedmix.export(run, file := run.parent / "model.onnx", model)
    import onnxruntime  # after the export, which turns its telemetry off

    return onnxruntime.InferenceSession(file)


def metadata(session):
    stored = session.get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in stored.items()}


def outputs_for(run, names, rows):
    """What fedmix makes of these rows as a CSV file."""
    with (path := run.parent / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *rows])
    model = fedmix.load_model(run)
    return model(model.read_inputs(path)).detach()


@pytest.mark.parametrize("name", ["table", "additive", "linear"])
def test_a_table_takes_raw_rows_with_gaps_extremes_and_unknown_categories(tmp_path, name):
    settings = {"data.missing": [-999, "Other"]}
    run = finished_run(tmp_path, table(*MIXED), name, settings=settings)
    rows = [
        ["east", 40, "M", 61],
        ["WEST", "", "other", 1e6],
        ["roof", -999, "", 20],
        ["", 55, "Other", ""],
    ]
    wanted = outputs_for(run, ["ward", "dose", "sex", "age"], rows).softmax(1)
    session, cells = exported(run), np.array(rows, object)
    numbers = np.where(cells[:, 1::2] == "", np.nan, cells[:, 1::2]).astype(np.float32)
    feed = {"inputs": numbers, "categories": cells[:, ::2]}
    np.testing.assert_allclose(session.run(["probabilities"], feed)[0], wanted, atol=1e-5)
    assert session.run(None, {key: x[:0] for key, x in feed.items()})[0].shape == (0, 2)
    assert metadata(session) == {
        "classes": ["no", "yes"],
        "label": "result",
        "input_columns": ["dose", "age"],
        "category_columns": ["ward", "sex"],
    }


def test_regression_gives_values_in_the_labels_units(tmp_path):
    schema = table(*MIXED, classes=(), target=(200_000, 50_000))
    run = finished_run(tmp_path, schema, "table", settings={"data.task": "regression"})
    rows = [["east", 40, "M", 61], ["west", "", "F", 20]]
    wanted = outputs_for(run, ["ward", "dose", "sex", "age"], rows)[:, 0]
    feed = {"inputs": np.float32([[40, 61], [np.nan, 20]]), "categories": np.array(rows)[:, ::2]}
    session = exported(run)
    np.testing.assert_allclose(session.run(["values"], feed)[0], wanted, rtol=1e-5)
    assert "classes" not in metadata(session)


def test_the_threshold_is_the_delivered_rounds(tmp_path):
    folder = RunFolder(finished_run(tmp_path, VECTORS))
    usual = {"loss": 1, "seconds": 1, "clients": 1, "participants": [], "workers": []}
    for number, threshold in enumerate([0.03, 0.08], 1):
        folder.metrics.append(
            RoundMetrics(round=number, threshold=threshold, positive="yes", **usual)
        )
    folder.update(delivered_round=1)
    wanted = {"classes": ["no", "yes"], "threshold": 0.03, "positive": "yes"}
    assert metadata(exported(folder.path)) == wanted


@pytest.mark.parametrize("spellings", [None, "same", "different"])
def test_categories_are_spelt_as_predict_allows(tmp_path, spellings):
    names = ("0", "38", "-7", "1.5", "Zürich", "New York", "a+b (c)", "O'Neil", "Straße", "Да")
    cells = [
        *names,
        *["00", "038", "38.0", "38,00", "38.", "+38", "380", "3", "-07", "7", "1,50", "01.5", "15"],
        *["ZÜRICH", "Zu\u0308rich", "Zurich", " New \u00a0York ", "new_york", "NEW-YORK."],
        *["newyork", "A+B (C)", "aab c", "o\u2019neil", "STRASSE", "straße", "дА", "NA", "", "."],
    ]
    run = finished_run(
        tmp_path,
        table(Column(name="kind", categories=names)),
        settings={"data.spellings": spellings} if spellings else {},
    )
    feed = {"inputs": np.empty((len(cells), 0), np.float32), "categories": np.c_[cells]}
    for cell, found in zip(cells, exported(run).run(None, feed)[0], strict=True):
        wanted = outputs_for(run, ["kind", "unused"], [[cell, "x"]]).softmax(1)[0]
        np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=repr(cell))


def test_categories_that_differ_only_in_case_stay_apart(tmp_path):
    letters = tuple("AaBbCc")
    run = finished_run(tmp_path, table(Column(name="n"), Column(name="key", categories=letters)))
    wanted = outputs_for(run, ["n", "key"], [[1, each] for each in letters]).softmax(1)
    feed = {"inputs": np.ones((6, 1), np.float32), "categories": np.c_[list(letters)]}
    np.testing.assert_allclose(exported(run).run(None, feed)[0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        (PHOTOS, "cnn"),
        (table(Column(name="dose"), Column(name="age")), "mlp"),
        (DataSchema(kind="text", input_shape=(WINDOW,), classes=tuple(SYMBOLS)), "lstm"),
    ],
)
def test_data_without_categories_has_one_input(tmp_path, schema, name):
    run = finished_run(tmp_path, schema, name)
    x = np.random.default_rng(0).integers(80, size=(5, *schema.input_shape)).astype(np.float32)
    (found,) = exported(run).run(None, {"inputs": x})
    np.testing.assert_allclose(found, fedmix.load_model(run)(x).detach().softmax(1), atol=1e-5)


class Own(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers, self.finish = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), finish

    def forward(self, x):
        return self.finish(self.layers(x))


def own_run(path, finish):
    def make(input_shape, num_classes):
        return Own(finish)

    return finished_run(path, VECTORS, "custom", make), make


def test_an_own_model_gives_one_file_without_its_source(tmp_path):
    run, make = own_run(tmp_path, lambda logits: {"logits": logits.squeeze()})
    x = np.float32([[4, 5, 6]])
    wanted = fedmix.load_model(run, make)(x)["logits"].detach()[None].softmax(1)
    np.testing.assert_allclose(exported(run, make).run(None, {"inputs": x})[0], wanted, atol=1e-5)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "run"]
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda logits: logits if logits.sum() > 0 else -logits, "torch cannot export it"),
        (lambda logits: logits + torch.randn_like(logits), "answers differ"),
        (lambda logits: logits if len(logits) == 3 else -logits, "torch cannot export it"),
    ],
)
def test_a_model_that_cannot_be_exported_leaves_the_old_file(tmp_path, capfd, finish, reason):
    run, make = own_run(tmp_path, finish)
    (file := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(InputError, match=reason):
        fedmix.export(run, file, make)
    assert file.read_text() == "old"
    assert capfd.readouterr() == ("", "")


def test_nothing_in_the_run_folder_is_overwritten(tmp_path):
    run = finished_run(tmp_path, VECTORS)
    (run / "kept.onnx").write_text("old")
    (tmp_path / "link").symlink_to(run)
    for file in (run / "kept.onnx", tmp_path / "link/kept.onnx", run / "absent/../kept.onnx"):
        with pytest.raises(InputError, match="nothing in a run folder"):
            fedmix.export(run, file)
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        fedmix.export(run, run / "model.safetensors")
    assert (run / "kept.onnx").read_text() == "old"
