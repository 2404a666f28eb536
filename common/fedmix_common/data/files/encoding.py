"""A data set as the array that a schema describes, and its training and test rows."""

import math

import numpy as np

from fedmix_common.data.files.embedding import image_features, text_inputs
from fedmix_common.data.files.raw_dataset import Array, Inputs, RawDataset
from fedmix_common.data.files.scratch import scratch_array
from fedmix_common.data.holdout import hold_out
from fedmix_common.data.partitions import grouped
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.windows import WINDOW
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import without_text


def encode(
    inputs: Inputs,
    schema: DataSchema,
    hardware: Hardware | None = None,
    *,
    keep_missing: bool = False,
) -> Array:
    """All inputs in stored units. An empty cell becomes its column's mean, or stays NaN.

    With `hardware`, a backbone's features are for training: they are computed there, and cached.
    """
    if schema.backbone and schema.columns:
        return _with_text(inputs, schema, hardware, keep_missing)
    if schema.backbone and not schema.tuned:
        return image_features(inputs, schema, hardware)
    if keep_missing:
        schema = schema.model_copy(update={"mean": (math.nan,)})
    is_bytes = (inputs.pixels and not schema.deep) or inputs.kind == "text"
    x = scratch_array((len(inputs), *schema.input_shape), np.uint8 if is_bytes else np.float32)
    start = 0
    for batch in inputs.batches(schema):
        x[start : start + len(batch)] = batch
        start += len(batch)
    return np.asarray(x)


def _with_text(
    inputs: Inputs, schema: DataSchema, hardware: Hardware | None, keep_missing: bool
) -> Array:
    plain = without_text(schema)
    others = encode(inputs, plain, keep_missing=keep_missing)
    x = scratch_array((len(inputs), *schema.input_shape), np.float32)
    for (column, place), (_, own) in zip(schema.places(), plain.places(), strict=True):
        is_text = column.is_text
        x[:, place] = text_inputs(inputs, column, schema, hardware) if is_text else others[:, own]
    return np.asarray(x)


def split_rows(
    dataset: RawDataset, share: float, order: Array, strata: Array
) -> tuple[Array, Array]:
    """The data's own parts, or else the last `share` of each stratum in `order` for testing."""
    if dataset.is_test is not None:
        return order[~dataset.is_test[order]], order[dataset.is_test[order]]
    gap = 0
    if dataset.inputs.kind == "text" and dataset.owners:
        # Windows overlap, so only the end of each text, past a gap, is unseen.
        order, strata, gap = np.arange(len(dataset)), dataset.owners.codes, WINDOW + 1
    groups = (order[members] for members in grouped(strata[order]))
    return hold_out(groups, share, gap, round_up=False)
