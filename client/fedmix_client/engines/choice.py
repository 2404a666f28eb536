"""Which engine trains a model on a device."""

from collections.abc import Callable

import torch
from torch import nn

from fedmix_client.engines import tuning
from fedmix_client.engines.eager import EagerEngine
from fedmix_client.engines.engine import Engine
from fedmix_client.engines.private.engine import PrivateEngine
from fedmix_client.engines.replay.engine import ReplayEngine
from fedmix_client.engines.replay.side_by_side import SideBySideEngine
from fedmix_client.engines.replica import Replica
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.models.layers import example_batch


def make_engine(
    experiment: Experiment,
    schema: DataSchema,
    make_model: Callable[[], nn.Module],
    device: torch.device,
) -> Engine:
    def make_replica() -> Replica:
        model = make_model().to(device)
        if tuning.takes_channels_last(model):
            model.to(memory_format=torch.channels_last)
        if experiment.has_budget:
            return Replica(experiment, schema, model, "fp32")
        precision = tuning.choose_precision(experiment.train, model, example_batch(schema, model))
        return Replica(experiment, schema, model, precision)

    replica = make_replica()
    if experiment.has_budget:
        return PrivateEngine(replica)
    work = experiment.train, replica.model, example_batch(schema, replica.model)
    if experiment.train.engine == "eager" or not tuning.is_worth_replaying(*work):
        return EagerEngine(replica)
    if device.type == "cuda":
        return SideBySideEngine(replica, make_replica, tuning.steps_at_once(*work))
    return ReplayEngine(replica)
