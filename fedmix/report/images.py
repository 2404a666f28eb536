"""The report's heat map and mean images, as PNGs inside the page."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from PIL import Image, ImageOps

from fedmix.pictures import as_images, as_png, in_stored_units
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_server.storage.details import Split

_MOST_COLUMNS = 1000
_MOST_CLIENT_LABELS = 40
_MOST_CLASS_LABELS = 62
_TILE_SIDE = 128


@dataclass(frozen=True)
class HeatMap:
    source: Markup
    clients: Sequence[str]  # labels, if there is room for them
    classes: Sequence[str]
    columns: int
    sizes: list[int]  # every client's records
    darkest: float  # the share of a client's records that the full colour stands for


@dataclass(frozen=True)
class Tile:
    source: Markup
    labels: list[tuple[str, float]]  # the commonest classes, with their shares


def heat_map(split: Split, classes: Sequence[str]) -> HeatMap:
    names, is_labelled = list(split.clients), len(split.clients) <= _MOST_CLIENT_LABELS
    if not is_labelled:  # like beside like, or so many columns would be noise
        names.sort(key=lambda name: _commonest_first(split.clients[name]))
    names = names[:: math.ceil(len(names) / _MOST_COLUMNS)]
    shares = np.zeros((len(classes), len(names)), dtype=np.float32)
    for column, name in enumerate(names):
        counts = split.clients[name]
        shares[list(counts), column] = np.array(list(counts.values())) / sum(counts.values())
    darkest = float(shares.max())
    grey = Image.fromarray((shares * (255 / darkest)).round().astype(np.uint8))
    return HeatMap(
        _embedded(ImageOps.colorize(grey, black="#f7fafc", white="#0b4f8a")),
        names if is_labelled else [],
        classes if len(classes) <= _MOST_CLASS_LABELS else [],
        len(names),
        [sum(counts.values()) for counts in split.clients.values()],
        darkest,
    )


def mean_tiles(means: Means, schema: DataSchema) -> list[Tile]:
    tiles = []
    for image, y in zip(as_images(in_stored_units(means.x, schema), schema), means.y, strict=True):
        image.thumbnail((_TILE_SIDE, _TILE_SIDE))
        top = y.argsort(descending=True, stable=True)[:2].tolist()
        top = top if schema.classes else []
        labels = [(schema.classes[index], float(y[index])) for index in top if y[index] > 0]
        tiles.append(Tile(_embedded(image), labels))
    return tiles


def _commonest_first(counts: dict[int, int]) -> list[int]:
    return sorted(counts, key=lambda index: -counts[index])


def _embedded(image: Image.Image) -> Markup:
    return Markup("data:image/png;base64," + base64.b64encode(as_png(image)).decode())
