"""A data set as a backbone takes it, or as the features that the backbone makes of it."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from fedmix_common.data.backbone import Backbone
from fedmix_common.data.cache import cached_arrays, open_array
from fedmix_common.data.files.notices import notice
from fedmix_common.data.files.raw_dataset import Array, Inputs
from fedmix_common.data.files.scratch import require_space, scratch_array
from fedmix_common.data.schema import Column, DataSchema
from fedmix_common.pretrained import features
from fedmix_common.pretrained.features import Batch, Hardware
from fedmix_common.pretrained.forms import for_whole_model
from fedmix_common.pretrained.tokens import tokenise

if TYPE_CHECKING:
    from fedmix_common.data.files.tables import Table

_EXACT = Hardware(may_round=False)


def image_features(inputs: Inputs, schema: DataSchema, hardware: Hardware | None) -> Array:
    backbone = cast(Backbone, schema.backbone)
    images = (image for batch in inputs.batches(for_whole_model(schema)) for image in batch)
    batches = features.image_batches(images, backbone, hardware or _EXACT)
    return _features(batches, len(inputs), backbone, hardware, lambda: inputs.hashes)


def text_inputs(
    inputs: Inputs, column: Column, schema: DataSchema, hardware: Hardware | None
) -> Array:
    backbone, texts = cast(Backbone, schema.backbone), cast("Table", inputs).prose(column.name)
    tokens = scratch_array((len(texts), backbone.tokens), np.int32)
    blanks = bool(hardware and hardware.blanks_failures)
    if cut := tokenise(backbone, texts, tokens, blanks_failures=blanks):
        notice(
            f"{cut:,} of the {len(texts):,} texts in column {column.name!r} are longer than the "
            f"{backbone.tokens} tokens that {backbone.name} reads. Only their start is used."
        )
    if schema.tuned:
        return tokens
    batches = features.token_batches(tokens, hardware or _EXACT)
    return _features(batches, len(tokens), backbone, hardware, lambda: tokens)


def _features(
    batches: Iterable[Batch],
    count: int,
    backbone: Backbone,
    hardware: Hardware | None,
    content: Callable[[], Array],
) -> Array:
    shape = (count, backbone.width)
    if hardware is None:
        features.fill_features(out := scratch_array(shape, np.float32), batches, backbone, _EXACT)
        return out

    def build(folder: Path) -> None:
        require_space(4 * count * backbone.width)
        out = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, shape)
        features.fill_features(out, batches, backbone, hardware)
        out.flush()

    digest = hashlib.sha256(content().view(np.uint8).data).hexdigest()
    key = f"features/{backbone.identity}/{hardware.device.type}/{hardware.uses_bf16}/{digest}"
    return open_array(cached_arrays(key, build) / "x.npy")
