"""What a command meant when run folders had format 1, so that it still resumes them.

Whoever changes a default or a preset adds its former value here.
"""

from typing import Any

from fedmix_common.experiment.loading import from_keys
from fedmix_common.experiment.schema import Experiment


def from_stored_keys(values: dict[str, Any]) -> Experiment:
    """A run folder lists every key of its time. One that it lacks must not get today's default."""
    return from_keys({"stopping.holdout": 0.0, "means.kind": "groups"} | values)


def with_format_1_defaults(experiment: Experiment) -> Experiment:
    values, origin = experiment.given(), experiment._origin
    if origin.preset == "demo":
        values = {"rounds": 100, "train.lr": 0.05} | values
    if origin.preset in ("cifar10", "cifar100"):
        for key in origin.keys & {"train.momentum", "train.weight_decay"}:
            del values[key]
    if experiment.means.model_fields_set:
        values.setdefault("means.rehearse", 0.0)
    values.setdefault("means.kind", "groups")
    if experiment.is_own_data:
        values = {"rounds": 50, "model.name": "mlp", "stopping.holdout": 0.0} | values
    if experiment.is_sites_run:
        majority = experiment.clients_per_round // 2 + 1
        values.setdefault("sites.quorum", max(majority, experiment.aggregate.least_updates))
    return from_keys(values)
