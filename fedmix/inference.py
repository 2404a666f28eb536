"""Use a run's model on new data, with the run's own preprocessing."""

import csv
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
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
from fedmix_common.models import ModelFactory, build_model, resolve_factory
from fedmix_common.tasks import Score, task_of
from fedmix_common.tensors.codec import split_groups, unpack
from fedmix_server.storage.run_folder import RunFolder

_Settings = Mapping[str, Any] | None
_FORMULA = re.compile(r"(?!-\d+$)\s*[=+\-@]|[\t\r]")


@dataclass(frozen=True)
class Prediction:
    input: str  # an image's file, or else the input's number, from 1
    prediction: str
    confidence: float


def load_model(
    run_dir: Path | str, model: str | ModelFactory | None = None, *, client: str | None = None
) -> nn.Module:
    """The run's model, in eval mode. It takes inputs in stored units and scales them itself.

    Its `read_inputs(path or Dataset)` makes such inputs, and `class_names` names its outputs.
    A custom `model` is named here, never by the folder, which may be a stranger's.
    Where the method keeps a part of the model at each client, `client` says whose to use.
    """
    folder = RunFolder(run_dir)
    module, schema = _trained(folder, model, client)
    module.register_forward_pre_hook(partial(_standardise, schema))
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
) -> Score:
    """The score on labelled records; on the test part only, if there is a train part too.

    `settings` say how the files were saved, where that differs from the run's own.
    """
    folder = RunFolder(run_dir)
    experiment = _for_reading(folder.experiment(), settings)
    module, schema = _trained(folder, model, client)
    return evaluation.evaluate(module, schema, read_labelled(data, experiment, schema))


def predict(
    run_dir: Path | str,
    data: DataSource | str,
    model: str | ModelFactory | None = None,
    *,
    settings: _Settings = None,
    client: str | None = None,
) -> list[Prediction]:
    """One prediction for each input, in order. Labels in the data are not read."""
    folder = RunFolder(run_dir)
    experiment = _for_reading(folder.experiment(), settings)
    module, schema = _trained(folder, model, client)
    contents, subset = read_unlabelled(data, experiment.data, schema)
    outputs = evaluation.logits_of(module, schema, subset)
    best = zip(*map(task_of(schema).predict, outputs), strict=True)
    indices, confidences = (torch.cat(batches).tolist() for batches in best)
    names = contents.files if len(contents.files) == len(subset) else range(1, len(subset) + 1)
    return [
        Prediction(str(name), schema.classes[index], confidence)
        for name, index, confidence in zip(names, indices, confidences, strict=True)
    ]


def write_predictions(predictions: list[Prediction], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["input", "prediction", "confidence"])
    writer.writerows(
        (as_cell(row.input), as_cell(row.prediction), f"{row.confidence:.4f}")
        for row in predictions
    )


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _trained(
    folder: RunFolder, model: str | ModelFactory | None, client: str | None
) -> tuple[nn.Module, DataSchema]:
    experiment, schema = folder.experiment(), folder.schema()
    # The initial weights are replaced anyway, and their path is the folder's word.
    without_weights = experiment.model.model_copy(update={"weights": None})
    factory = resolve_factory(model) if isinstance(model, str) else model
    module = build_model(experiment.model_copy(update={"model": without_weights}), schema, factory)
    try:
        module.load_state_dict(_weights(folder, client))
    except RuntimeError as error:
        raise InputError(f"The weights in {folder.path} do not fit this model: {error}") from None
    return module.eval(), schema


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


def _read_inputs(
    experiment: Experiment, schema: DataSchema, data: DataSource | str, settings: _Settings = None
) -> Tensor:
    return read_unlabelled(data, _for_reading(experiment, settings).data, schema)[1].records.x


def _for_reading(experiment: Experiment, settings: _Settings) -> Experiment:
    return experiment.model_copy(
        update={"data": with_reading_keys(experiment.data, settings or {})}
    )
