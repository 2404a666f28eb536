"""The experiment as workers see it: with no path, so nothing for them to open or import."""

import json
from typing import Any

from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.loading import PATH_KEYS, from_keys


def encode_experiment(experiment: Experiment) -> str:
    return json.dumps(_without_paths(experiment))


def decode_experiment(text: str) -> Experiment:
    try:
        sent = from_keys(dict(json.loads(text)))
    except (InputError, ValueError, TypeError) as error:
        raise InputError(
            f"This worker cannot read the coordinator's experiment. Do both run the same version "
            f"of fedmix? {error}"
        ) from None
    return from_keys(_without_paths(sent))  # the coordinator is not trusted to have removed them


def _without_paths(experiment: Experiment) -> dict[str, Any]:
    values = experiment.resolved(whole=True)
    for key in PATH_KEYS:
        values.pop(key, None)
    if experiment.model.is_custom:
        values["model.name"] = "custom"
    if experiment.model.is_pretrained:  # workers know it by its hash
        values["model.name"] = "hf:pretrained"
    if experiment.method.is_custom:
        values["method.name"] = "custom"
    return values
