"""Use a run's model on new data, with the run's own preprocessing."""

import csv
import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from fedmix_client.site.state_store import StateStore
from fedmix_common import evaluation
from fedmix_common.data.files import DataSource, read_labelled, read_unlabelled
from fedmix_common.data.files.reading import with_reading_keys
from fedmix_common.data.names import listed
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.figures import Figures
from fedmix_common.models import ModelFactory, build_model, resolve_factory
from fedmix_common.models.head import Head
from fedmix_common.models.outputs import as_logits
from fedmix_common.models.whole import WholeModel
from fedmix_common.pretrained.forms import for_whole_model
from fedmix_common.tasks import Classification, Regression, Score, Task, task_of
from fedmix_common.tasks.class_score import positive_by_name
from fedmix_common.tensors.codec import split_groups, unpack
from fedmix_server.storage.run_folder import RunFolder

log = logging.getLogger("fedmix")

_Settings = Mapping[str, Any] | None
_FEW_CLASSES = 20
_COLUMNS = ("input", "prediction", "confidence")
_FORMULA = re.compile(r"(?!-\d+$)\s*[=+\-@]|[\t\r]")


@dataclass(frozen=True)
class Prediction:
    input: str  # an image's file, or else the input's number, from 1
    prediction: str | float  # a class, or a value in the label's units
    confidence: float | None = None  # the probability of that class
    probabilities: dict[str, float] = field(default_factory=dict, compare=False)


def load_model(
    run_dir: Path | str, model: str | ModelFactory | None = None, *, client: str | None = None
) -> nn.Module:
    """The run's model, in eval mode. It takes inputs in stored units and scales them itself.

    Its `read_inputs(path or Dataset)` makes such inputs, and `class_names` names its outputs.
    For regression, its one output is in the label's units.
    A custom `model` is named here, never by the folder, which may be a stranger's.
    Where the method keeps a part of the model at each client, `client` says whose to use.
    """
    folder = RunFolder(run_dir)
    module, schema = _whole(folder, model, client)
    module.register_forward_pre_hook(partial(_standardise, schema))
    if isinstance(task := task_of(schema), Regression):
        module.register_forward_hook(partial(_in_label_units, task))
    read_inputs = partial(_read_inputs, folder.experiment(), schema)
    vars(module).update(class_names=schema.classes, read_inputs=read_inputs)
    return module


def evaluate(
    run_dir: Path | str,
    data: DataSource | str,
    model: str | ModelFactory | None = None,
    *,
    settings: _Settings = None,
    client: str | None = None,
    threshold: float | None = None,
) -> Score:
    """The score on labelled records; on the test part only, if there is a train part too.

    `settings` say how the files were saved, where that differs from the run's own.
    `threshold` is as for `predict`.
    """
    folder = RunFolder(run_dir)
    experiment = _for_reading(folder.experiment(), settings)
    module, schema = _trained(folder, model, client)
    task = _task(folder, threshold)
    return evaluation.evaluate(module, schema, read_labelled(data, experiment, schema), task)


def predict(
    run_dir: Path | str,
    data: DataSource | str,
    model: str | ModelFactory | None = None,
    *,
    settings: _Settings = None,
    client: str | None = None,
    threshold: float | None = None,
    probabilities: bool | None = None,
) -> list[Prediction]:
    """One prediction for each input, in order. Labels in the data are not read.

    Of two classes, the positive one is predicted from a probability of `threshold` up; by default
    the run's own, if it chose one. Every class's `probabilities` are given by default for up to 20.
    """
    folder = RunFolder(run_dir)
    experiment = _for_reading(folder.experiment(), settings)
    module, schema = _trained(folder, model, client)
    task, classes = _task(folder, threshold), schema.classes
    if probabilities and not classes:
        raise InputError("A regression model gives values, not probabilities.")
    if probabilities is None:
        probabilities = len(classes) <= _FEW_CLASSES
    contents, subset = read_unlabelled(data, experiment.data, schema)
    answers = chain.from_iterable(
        _answers(task, outputs, probabilities)
        for outputs in evaluation.logits_of(module, schema, subset)
    )
    names = contents.files if len(contents.files) == len(subset) else range(1, len(subset) + 1)
    return [Prediction(str(name), *answer) for name, answer in zip(names, answers, strict=True)]


def write_predictions(
    predictions: list[Prediction], file: TextIO, probabilities: bool = False
) -> None:
    writer = csv.writer(file, lineterminator="\n")
    if predictions and predictions[0].confidence is None:
        writer.writerow(_COLUMNS[:2])
        writer.writerows((as_cell(row.input), f"{row.prediction:.10g}") for row in predictions)
        return
    classes = list(predictions[0].probabilities) if predictions and probabilities else []
    prefix = "p_" if set(classes) & set(_COLUMNS) else ""
    writer.writerow([*_COLUMNS, *(as_cell(prefix + name) for name in classes)])
    for row in predictions:
        cells = as_cell(row.input), as_cell(str(row.prediction)), f"{row.confidence:.4f}"
        writer.writerow([*cells, *(f"{row.probabilities[name]:.8g}" for name in classes)])


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _task(folder: RunFolder, threshold: float | None) -> Task:
    """The run's task, deciding by `threshold` or by the run's own."""
    task = task_of(folder.schema())
    if not isinstance(task, Classification) or task.outputs != 2:
        if threshold is not None:
            raise InputError("A threshold applies only to a model of two classes. Leave it out.")
        return task
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"A threshold is a probability between 0 and 1, not {threshold}.")
    run = folder.delivered_metrics() if folder.metrics.count() else Figures()
    positive = run.positive
    if chosen := threshold or run.threshold:
        positive = positive or task.classes[positive_by_name(task.classes)]
        why = (
            ""
            if threshold
            else " The run chose that on validation records; --threshold changes it."
        )
        log.info("Predicting %r from a probability of %.4g up.%s", positive, chosen, why)
    return replace(task, positive=positive, threshold=chosen)


def _answers(task: Task, outputs: Tensor, with_probabilities: bool) -> Iterator[tuple[Any, ...]]:
    """The fields of each record's `Prediction`, after its name."""
    predicted = task.predict(outputs).tolist()
    if not isinstance(task, Classification):
        yield from zip(predicted)
        return
    for index, row in zip(predicted, outputs.double().softmax(1).numpy(), strict=True):
        each = dict(zip(task.classes, row.tolist(), strict=True)) if with_probabilities else {}
        yield task.classes[index], float(row[index]), each


def _trained(
    folder: RunFolder, model: str | ModelFactory | None, client: str | None
) -> tuple[nn.Module, DataSchema]:
    experiment, schema = folder.experiment(), folder.schema()
    if folder.backbone() and model is not None:
        raise InputError(f"{folder.path} holds its pretrained model, so leave out --model.")
    # The initial weights are replaced anyway, and their path is the folder's word.
    without_weights = experiment.model.model_copy(update={"weights": None})
    factory = resolve_factory(model) if isinstance(model, str) else model
    module = build_model(experiment.model_copy(update={"model": without_weights}), schema, factory)
    try:
        module.load_state_dict(_weights(folder, client))
    except RuntimeError as error:
        raise InputError(f"The weights in {folder.path} do not fit this model: {error}") from None
    return module.eval(), schema


def _whole(
    folder: RunFolder, model: str | ModelFactory | None, client: str | None
) -> tuple[nn.Module, DataSchema]:
    """With the backbone in front, where the run trained only a head."""
    module, schema = _trained(folder, model, client)
    if not isinstance(module, Head):
        return module, schema
    whole = WholeModel(schema := for_whole_model(schema), task_of(schema).outputs)
    whole.head = module
    return whole.eval(), schema


def _weights(folder: RunFolder, client: str | None) -> dict[str, Tensor]:
    info = folder.info()
    if not info.local or not (state := folder.checkpoints.newest()):
        return folder.weights()
    kept = state.clients.get(client or "") or StateStore(info.id, client or "").load(state.round)
    if not (own := split_groups(kept)["local"]):
        raise InputError(
            f"In the run in {folder.path}, each client keeps {listed(info.local, 2)} to itself. "
            "Say whose model to use with --client, or client= in Python. It must have trained, "
            "and a site's is only on its own machine."
        )
    return unpack(folder.base()) | unpack(state.delivered) | own


def _standardise(schema: DataSchema, module: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
    x = torch.as_tensor(inputs[0])
    shape = schema.input_shape
    if x.shape[1:] == (math.prod(shape),) and shape[0] == 1:
        x = x.reshape(-1, *shape)
    if x.shape[1:] != shape:
        raise InputError(
            f"The model takes a batch of inputs of shape {shape}, not {tuple(x.shape)}. "
            "model.read_inputs(path) makes one from files."
        )
    return schema.standardise(x)


def _in_label_units(task: Regression, module: nn.Module, inputs: object, outputs: Any) -> Tensor:
    return as_logits(outputs) * task.std + task.mean


def _read_inputs(
    experiment: Experiment, schema: DataSchema, data: DataSource | str, settings: _Settings = None
) -> Tensor:
    return read_unlabelled(data, _for_reading(experiment, settings).data, schema)[1].records.x


def _for_reading(experiment: Experiment, settings: _Settings) -> Experiment:
    return experiment.model_copy(
        update={"data": with_reading_keys(experiment.data, settings or {})}
    )
