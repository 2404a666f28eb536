"""The model that suits the data, and the settings that suit that model."""

from typing import TYPE_CHECKING, Any

from fedmix_common.experiment.learning import TABLE_MODELS
from fedmix_common.experiment.loading import from_keys
from fedmix_common.experiment.schema import Experiment

if TYPE_CHECKING:
    from fedmix_common.data.schema import DataSchema


def choices_for(experiment: Experiment, schema: "DataSchema") -> dict[str, Any]:
    """A value for each key that the experiment leaves open. Workers work out the same."""
    name, keys = experiment.model.name, experiment.open_keys()
    chosen = {key: experiment.value(key) for key in keys}
    if name == "auto":
        is_table = schema.kind == "array" and len(schema.input_shape) == 1
        is_table &= experiment.method.layer is None  # the layer is one of the mlp's
        name = "table" if is_table else "lstm" if schema.kind == "text" else "mlp"
        chosen["model.name"] = name
    if name in TABLE_MODELS:
        chosen |= {key: own for key, own in _for_tables(experiment, schema).items() if key in keys}
    return {key: value for key, value in chosen.items() if value is not None}


def with_choices(experiment: Experiment, choices: dict[str, Any]) -> Experiment:
    return from_keys(experiment.given() | choices) if choices else experiment


def _for_tables(experiment: Experiment, schema: "DataSchema") -> dict[str, Any]:
    keys, means = experiment.open_keys(), experiment.means
    values: dict[str, Any] = {
        "train.weight_decay": _weight_decay(schema.records or 10_000),
        # FedMix scales the inputs by 1 - lam, which would move the edges that the model learns.
        "method.lam": 0.005,
        "sites.compare": True,
        "means.rehearse_centres": 0.0,  # in ten steps a client forgets no class
    }
    if experiment.train.optimiser == "sgd":
        values["train.lr"] = 0.05
    if "train.epochs" in keys or experiment.train.steps:
        # Equal steps keep a large site from drifting further than a small one.
        values |= {"train.steps": 10, "train.batch_size": 128}
        values["train.fit_batches"] = "train.batch_size" in keys
    if means.group_size == "all":  # or a tiny site's label would count as much as a large one's
        values["means.fold"] = "all"
    if experiment.recipe == "tuned":
        values |= {"aggregate.momentum": 0.9, "aggregate.moving_average": 0.97}
    return values


def _weight_decay(records: int) -> float:
    """It falls with the records, as a prior's pull does. The larger network needs more of it."""
    return min(0.05, max(8 / records, min(0.005, 30 / records)))
