"""Means as images."""

import io

import torch
from PIL import Image
from torch import Tensor

from fedmix_common.data.schema import DataSchema


def in_stored_units(x: Tensor, schema: DataSchema) -> Tensor:
    """Undo `DataSchema.standardise`."""
    shape = (-1, *[1] * (len(schema.input_shape) - 1))
    return x * torch.tensor(schema.std).view(shape) + torch.tensor(schema.mean).view(shape)


def labels_in_stored_units(y: Tensor, schema: DataSchema) -> Tensor:
    mean, std = schema.target or (0, 1)
    return y * std + mean


def as_images(x: Tensor, schema: DataSchema) -> list[Image.Image]:
    """One RGB image for each input, which is in stored units."""
    bounds = None if schema.deep else schema.bounds  # deep images use a sliver of theirs
    low, high = bounds or (float(x.min()), float(x.max()))
    pixels = ((x - low) / (high - low or 1)).clamp(0, 1).mul(255).round().byte()
    if pixels.shape[1] not in (1, 3):
        pixels = pixels.flatten(1, 2).unsqueeze(1)  # the channels, one above the other
    tiles = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [Image.fromarray(tile.numpy()) for tile in tiles]


def as_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()
