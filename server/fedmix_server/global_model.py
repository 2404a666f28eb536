"""The run's model, split into what is averaged in every round and the base, which is not."""

import logging

from torch import nn

from fedmix_common import limits
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import ConflictError, InputError
from fedmix_common.experiment import Experiment
from fedmix_common.methods.base import Method
from fedmix_common.models.layers import example_batch
from fedmix_common.models.trainable import frozen_names, local_names
from fedmix_common.tensors.codec import layout_of, pack, unpack
from fedmix_common.tensors.flat import FlatTensors, arrange, layout_difference, size_of, values_in
from fedmix_common.updates.state import GlobalState
from fedmix_server.storage.run_folder import RunFolder

log = logging.getLogger("fedmix")


def start_or_resume(
    experiment: Experiment, schema: DataSchema, model: nn.Module, method: Method, folder: RunFolder
) -> tuple[GlobalState, FlatTensors]:
    """The state to go on from, and the base, which is loaded into `model`."""
    tensors = model.state_dict()
    if size_of(layout_of(tensors)) > limits.MODEL_BYTES // 2:  # a worker's sum is twice as large
        raise InputError(f"The model is past the limit of {limits.MODEL_BYTES // 2:,} bytes.")
    if state := folder.checkpoints.newest():
        base = folder.base()
        stored = arrange([*state.weights.layout, *base.layout])
        if difference := layout_difference(layout_of(tensors), stored):
            raise ConflictError(
                f"The model has changed since the run in {folder.path} began: {difference}."
            )
        log.info("Resuming after round %d.", state.round)
        model.load_state_dict(unpack(base), strict=False)
        return state, base

    local = local_names(model, method)
    unshared = local | frozen_names(model, example_batch(schema, model))
    weights = pack({name: own for name, own in tensors.items() if name not in unshared})
    controls = 4 * values_in(weights.layout) * experiment.partition.clients
    check_state_size(controls if experiment.aggregate.scaffold else 0)
    base = pack({name: tensors[name] for name in unshared})
    folder.save_base(base, local)
    return GlobalState(0, weights), base


def check_state_size(size: int) -> None:
    if size > limits.STATE_BYTES:
        raise InputError(
            f"The method's state would take {size:,} bytes, past the limit of "
            f"{limits.STATE_BYTES:,}. Use fewer clients or a smaller model, or a method that keeps "
            "less for each client: aggregate.scaffold keeps a whole model's worth."
        )
