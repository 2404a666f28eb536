"""The model that suits the data, and the settings that suit that model."""

from typing import TYPE_CHECKING, Any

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


def choices_for(experiment: Experiment, schema: "DataSchema") -> dict[str, Any]:
    """A value for each key that the experiment leaves open. Workers work out the same."""
    name, keys = experiment.model.name, experiment.open_keys()
    chosen = {key: experiment.value(key) for key in keys}
    if name == "auto":
        chosen["model.name"] = name = _model_for(experiment, schema)
    if (name in TABLE_MODELS or schema.backbone) and not experiment.has_budget:
        chosen |= {key: own for key, own in _for_vectors(experiment, schema).items() if key in keys}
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
        return "mlp" if experiment.model.weights else "cnn"
    return "table" if len(schema.input_shape) == 1 else "mlp"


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


def _weight_decay(records: int) -> float:
    """It falls with the records, as a prior's pull does. The larger network needs more of it."""
    return min(0.05, max(8 / records, min(0.005, 30 / records)))
