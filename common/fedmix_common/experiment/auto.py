"""The model that suits the data, and the settings that suit that model."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from fedmix_common.experiment.learning import TABLE_MODELS
from fedmix_common.experiment.loading import from_keys
from fedmix_common.experiment.privacy import HEAD_SHARE
from fedmix_common.experiment.schema import Experiment

if TYPE_CHECKING:
    from fedmix_common.data.schema import DataSchema

_HEAD_DECAY = 3.0  # over the records
_BEFORE_TUNING_TOO = (
    *("seed", "clients_per_round", "data.", "partition.", "model.name", "sites.", "personal."),
    *("stopping.holdout", "aggregate.rule", "aggregate.trim", "aggregate.clip"),
    *("privacy.epsilon", "privacy.delta"),
)


class _Scale(NamedTuple):
    clip: float
    gathered: float  # the standard deviation of all the noise in a weight
    longest: float  # step, before momentum; with little noise, a longer one would overshoot


_FOR_NETWORKS = _Scale(clip=1.0, gathered=0.1, longest=1.0)
_FOR_HEADS = _Scale(clip=3.0, gathered=0.13, longest=1.0)
_FOR_VALUES = _Scale(clip=2.0, gathered=0.12, longest=0.3)
# These clip few records, since those of a rare class would be the first.
_FOR_TWO_CLASSES = _Scale(clip=15.0, gathered=0.13, longest=0.6)
_FOR_TABLES = _Scale(clip=6.0, gathered=0.18, longest=1.0)


def choices_for(experiment: Experiment, schema: "DataSchema") -> dict[str, Any]:
    """A value for each key that the experiment leaves open. Workers work out the same."""
    name, keys = experiment.model.name, experiment.open_keys()
    chosen = {key: experiment.value(key) for key in keys}
    if name == "auto":
        chosen["model.name"] = name = _model_for(experiment, schema)
    suited = _for_vectors(experiment, schema) if name in TABLE_MODELS or schema.backbone else {}
    if experiment.has_budget:
        suited |= _under_a_budget(experiment, schema, name)
    chosen |= {key: own for key, own in suited.items() if key in keys}
    return {key: value for key, value in chosen.items() if value is not None}


def with_choices(experiment: Experiment, choices: dict[str, Any]) -> Experiment:
    return from_keys(experiment.given() | choices) if choices else experiment


def for_head(experiment: Experiment) -> Experiment:
    """What comes before tuning: an untrained head's gradients would only harm the backbone."""
    kept = {
        key: value
        for key, value in experiment.given().items()
        if key.startswith(_BEFORE_TUNING_TOO)
    }
    if experiment.has_budget:
        kept["privacy.share"] = max(0.01, HEAD_SHARE * experiment.privacy.share)
    return from_keys(kept | {"method.name": "fedavg"})


def _model_for(experiment: Experiment, schema: "DataSchema") -> str:
    if schema.backbone:
        return f"hf:{schema.backbone.name}"
    if schema.kind == "text":
        return "lstm"
    if experiment.method.layer is not None:  # it is one of the mlp's
        return "mlp"
    if schema.kind == "image":
        cnn = "cnn-small" if experiment.has_budget else "cnn"
        return "mlp" if experiment.model.weights else cnn
    if len(schema.input_shape) > 1:
        return "mlp"
    # A network's gradients outgrow the clip, and a rare class's probability then falls to nothing.
    return "additive" if experiment.has_budget and not schema.target else "table"


def _for_vectors(experiment: Experiment, schema: "DataSchema") -> dict[str, Any]:
    """For a table's columns, or a backbone's features."""
    keys, means = experiment.open_keys(), experiment.means
    values: dict[str, Any] = {
        "train.weight_decay": _weight_decay(schema.records or 10_000),
        # FedMix scales the inputs by 1 - lam, which would move the edges that the model learns.
        "method.lam": 0.005,
        "sites.compare": not schema.backbone,
        "means.rehearse_centres": 0.0,  # in ten steps a client forgets no class
    }
    if schema.backbone and all(column.is_text for column in schema.columns):
        values["train.weight_decay"] = _HEAD_DECAY / (schema.records or 10_000)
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


def _under_a_budget(experiment: Experiment, schema: "DataSchema", name: str) -> dict[str, Any]:
    """The rate at which the noise that gathers in a weight over the run has a set size."""
    if schema.target:
        scale = _FOR_VALUES
    elif schema.backbone:
        scale = _FOR_TWO_CLASSES if len(schema.classes) == 2 else _FOR_HEADS
    else:
        scale = _FOR_TABLES if name in TABLE_MODELS else _FOR_NETWORKS
    privacy, train, aggregate = experiment.privacy, experiment.train, experiment.aggregate
    clip = scale.clip if "privacy.clip" in experiment.open_keys() else privacy.clip
    if train.optimiser != "sgd":
        return {"privacy.clip": clip, "train.lr": train.lr}
    assert privacy.epsilon is not None
    clients = 1 if experiment.method.name == "pooled" else experiment.partition.clients
    records = schema.records or 10_000
    noise = 3.9 / privacy.epsilon**0.88 / math.sqrt(privacy.share)  # about that of a single sum
    noise *= clients / math.sqrt(min(clients, experiment.clients_per_round)) / records
    steps = experiment.rounds * (
        train.steps or train.epochs * math.ceil(records / clients / train.batch_size)
    )
    step = scale.gathered / noise / steps * (1 - aggregate.momentum) * (1 - train.momentum)
    return {"privacy.clip": clip, "train.lr": float(f"{min(step, scale.longest) / clip:.2g}")}


def _weight_decay(records: int) -> float:
    """It falls with the records, as a prior's pull does. The larger network needs more of it."""
    return min(0.05, max(8 / records, min(0.005, 30 / records)))
