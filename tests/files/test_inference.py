import csv
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from fedmix import inference
from fedmix.cli import data_commands
from fedmix.cli.evaluation import lines_of
from fedmix.inspection import inspect_benchmark
from fedmix_common.data.schema import PIXEL_BOUNDS, Column, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder

TABLE = DataSchema(
    kind="array",
    input_shape=(2,),
    classes=("=low()", "high"),
    mean=(100, 0),
    std=(10, 1),
    columns=(Column(name="dose"), Column(name="age")),
    label="result",
)
PHOTOS = DataSchema(
    kind="image",
    input_shape=(1, 4, 4),
    classes=("dark", "light"),
    mean=(128,),
    std=(64,),
    bounds=PIXEL_BOUNDS,
)


def make(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(input_shape).numel(), num_classes))


def finished_run(path, schema, source="sites", name="custom"):
    """Its model picks the second class when the first input is above the run's mean."""
    folder = RunFolder(path / "run")
    settings = {"data.source": source, "model.name": name, "model.weights": "absent.safetensors"}
    settings["data.task"] = "regression" if schema.target else "classification"
    with folder.opened(load_experiment("demo", settings), ""):
        folder.update(state="finished", data_schema=schema)
    weights = make(schema.input_shape, len(schema.classes) or 1).state_dict()
    weights = {key: torch.zeros_like(value) for key, value in weights.items()}
    weights["1.weight"][-1, 0] = 1
    safetensors.torch.save_file(weights, folder.path / "model.safetensors")
    return folder.path


def test_a_table_gets_one_safe_row_for_each_input(tmp_path):
    (tmp_path / "new.csv").write_text("id;Age;Dose\n1;50;90,0\n\n2;50;110,0\n")
    text = io.StringIO()
    rows = inference.predict(finished_run(tmp_path, TABLE), tmp_path / "new.csv", make)
    inference.write_predictions(rows, text)
    assert list(csv.reader(text.getvalue().splitlines())) == [
        ["input", "prediction", "confidence"],
        ["1", "'=low()", "0.7311"],
        ["2", "high", "0.7311"],
    ]


def test_evaluation_uses_the_runs_label_and_scaling(tmp_path):
    (tmp_path / "test.csv").write_text("result,age,dose\nHIGH,1,110\nhigh,1,90\nhigh,1,120\n")
    score = inference.evaluate(finished_run(tmp_path, TABLE), tmp_path / "test.csv", make)
    assert (score.correct, score.records) == (2, 3)


def test_the_runs_threshold_decides_and_leaves_probabilities_alone(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(inference.log, "handlers", [caplog.handler])
    caplog.set_level("INFO", "fedmix")
    run, path = finished_run(tmp_path, TABLE), tmp_path / "new.csv"
    path.write_text("result,age,dose\nhigh,1,110\nhigh,1,140\n")
    plain = inference.predict(run, path, make)
    empty = {"loss": 1, "seconds": 1, "clients": 1, "participants": [], "workers": []}
    chosen = RoundMetrics(round=1, threshold=0.05, positive="=low()", **empty)
    RunFolder(run).metrics.append(chosen)
    rows = inference.predict(run, path, make)
    assert [row.prediction for row in rows] == ["=low()", "high"]
    assert [row.probabilities for row in rows] == [row.probabilities for row in plain]
    assert "Predicting '=low()' from a probability of 0.05" in caplog.text
    assert inference.evaluate(run, path, make).correct == 1
    assert inference.evaluate(run, path, make, threshold=0.5).correct == 2
    assert inference.predict(run, path, make, threshold=0.5) == plain
    inference.write_predictions(rows, text := io.StringIO(), probabilities=True)
    assert text.getvalue().splitlines()[:2] == [
        "input,prediction,confidence,'=low(),high",
        "1,'=low(),0.2689,0.26894142,0.73105858",
    ]
    assert "no record of the class '=low()'" in lines_of(inference.evaluate(run, path, make))[-1]


@pytest.mark.parametrize("threshold", [0, 1, 50, float("nan")])
def test_a_threshold_is_a_probability(tmp_path, threshold):
    with pytest.raises(InputError, match="between 0 and 1"):
        inference.predict(finished_run(tmp_path, TABLE), "new.csv", make, threshold=threshold)


def test_regression_answers_in_the_labels_units(tmp_path, capsys, monkeypatch):
    run = finished_run(tmp_path, TABLE.model_copy(update={"classes": (), "target": (500, 20)}))
    (path := tmp_path / "new.csv").write_text("result,age,dose\n523,1,110\n477,1,90\n")
    inference.write_predictions(inference.predict(run, path, make), text := io.StringIO())
    assert text.getvalue() == "input,prediction\n1,520\n2,480\n"
    model = inference.load_model(run, make)
    assert model(model.read_inputs(path)).tolist() == [[520], [480]]
    monkeypatch.setattr(data_commands, "show_log", lambda: None)
    data_commands.evaluate(run, path, f"{__file__}:make", as_json=True)
    figures = json.loads(capsys.readouterr().out)
    assert [figures[name] for name in ("rmse", "mae", "r2")] == pytest.approx(
        [3, 3, 1 - 9 / 529], 1e-5
    )
    with pytest.raises(InputError, match="not probabilities"):
        inference.predict(run, path, make, probabilities=True)
    with pytest.raises(InputError, match="two classes"):
        inference.predict(run, path, make, threshold=0.2)


def test_a_loaded_model_scales_raw_inputs_itself(tmp_path):
    (tmp_path / "new").mkdir()
    Image.new("RGB", (30, 20), "white").save(tmp_path / "new" / "b.png")
    Image.new("L", (5, 5), 64).save(tmp_path / "new" / "a.png")
    run = finished_run(tmp_path, PHOTOS)
    model = inference.load_model(run, make)
    assert not model.training and model.class_names == ("dark", "light")
    assert model(model.read_inputs(tmp_path / "new"))[:, 1].tolist() == [-1, 127 / 64]
    rows = inference.predict(run, tmp_path / "new", make)
    assert [(row.input, row.prediction) for row in rows] == [("a.png", "dark"), ("b.png", "light")]


def test_inputs_in_other_units_are_refused(tmp_path):
    np.savez(tmp_path / "new.npz", x=np.full((2, 4, 4), 0.5))
    with pytest.raises(InputError, match="between 0 and 1"):
        inference.predict(finished_run(tmp_path, PHOTOS), tmp_path / "new.npz", make)


def test_a_public_sets_classes_may_be_given_as_numbers(tmp_path):
    np.savez(tmp_path / "test.npz", x=np.repeat([[0], [200]], 16, 1), y=[0, 1])
    run = finished_run(tmp_path, PHOTOS, "mnist")
    assert inference.evaluate(run, tmp_path / "test.npz", make).accuracy == 1


def test_a_folder_cannot_make_its_reader_import_code(tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="--model"):
        inference.load_model(finished_run(tmp_path, TABLE, name=f"{tmp_path}/theirs.py:make"))
    assert not (tmp_path / "ran").exists()


def test_inspecting_a_benchmark_shows_its_split_and_means(tmp_path):
    lines = list(inspect_benchmark(load_experiment("demo", {"means.rehearse": 0}), tmp_path))
    assert sum(line.startswith("  client-") for line in lines) == 20
    labels = np.loadtxt(tmp_path / "means.csv", delimiter=",", skiprows=1)
    assert np.count_nonzero(labels, axis=1).tolist() == [2] * 20
    with Image.open(tmp_path / "means.png") as sheet:
        assert sheet.size == (12 * (5 * 9 - 1), 12 * (4 * 9 - 1))


def test_a_file_to_predict_on_may_be_saved_in_its_own_way(tmp_path):
    path, run = tmp_path / "new.csv", finished_run(tmp_path, TABLE)
    path.write_text("50;90,000;high\n50;110,000;high\n", "utf-16")
    columns = ["age", "dose", "result"]
    saved = {"data.encoding": "utf-16", "data.columns": columns, "data.decimal": ","}
    rows = inference.predict(run, path, make, settings=saved)
    assert [row.prediction for row in rows] == ["=low()", "high"]
    assert inference.evaluate(run, path, make, settings=saved).correct == 1
    inputs = inference.load_model(run, make).read_inputs(path, saved)
    assert inputs.tolist() == [[90, 50], [110, 50]]
    with pytest.raises(InputError, match=r"'data\.label' cannot be set here"):
        inference.predict(run, path, make, settings={"data.label": "age"})


def test_inspecting_a_table_lists_each_columns_kind(tmp_path):
    (tmp_path / "t.csv").write_text("dose,town,label\n" + "1,Oslo,x\n2,Bern,y\n" * 20)
    data = {"source": "files", "path": str(tmp_path / "t.csv")}
    experiment = load_experiment("demo", {"data": data, "partition.kind": "iid"})
    lines = list(inspect_benchmark(experiment, tmp_path))
    assert lines[1:3] == ["  'dose' (number)", "  'town' (category): one of 'Bern', 'Oslo'"]
