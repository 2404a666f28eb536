"""Image files of any size, mode and orientation, as arrays of one shape."""

import io
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fedmix_common import limits
from fedmix_common.data.files.raw_dataset import Array, Inputs
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import TINY_SIDE

SUFFIXES = ".png .jpg .jpeg .jfif .webp .bmp .gif .tif .tiff .avif .ppm .pgm .heic"
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L")
_GREY_MODES = ("1", "L", "LA", *_DEEP_MODES)
LARGEST_KEPT_SIDE = 128
_DEFAULT_SIDE = 64
_ENOUGH_LEVELS = 64  # of the 256 that the top byte of a 16-bit value has
_BLACK = 16  # the top byte of a 12-bit value is below this
_SAY_DEPTH = "Say how many bits the 16-bit files use, such as with --set data.bit_depth=12."


class _Survey(NamedTuple):
    sizes: list[tuple[int, int]]
    channels: list[int]
    levels: range | None  # those that 98% of the 16-bit files' pixels have in their top byte
    depths: set[int]
    deep_colour: str | None  # a 16-bit colour file, of which Pillow reads only the top bytes


class Pictures(Inputs):
    kind = "image"
    pixels = True

    def __init__(
        self, count: int, files: Callable[[], Iterable[tuple[str, bytes]]], bit_depth: int | None
    ) -> None:
        self._count = count
        self._files = files  # each one's name for messages, and its content
        self._bit_depth = bit_depth

    def __len__(self) -> int:
        return self._count

    @property
    def shape(self) -> tuple[int, ...]:
        return natural_shape(max(self._survey.channels), self._survey.sizes)

    @property
    def forms(self) -> list[tuple[int, int, int]]:
        """Each image's own channels, height and width."""
        pairs = zip(self._survey.channels, self._survey.sizes, strict=True)
        return [(channels, *size) for channels, size in pairs]

    @property
    def deep(self) -> bool:
        levels = self._survey.levels
        return not self._bit_depth and levels is not None and len(levels) < _ENOUGH_LEVELS

    @property
    def photos(self) -> bool:
        return statistics.median_low(map(max, self._survey.sizes)) > TINY_SIDE

    @property
    def variant(self) -> str:
        if self._survey.levels is not None and self._bit_depth not in (None, 16):
            return f"{self._bit_depth} bits"
        return "deep" if self.deep else ""

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        if not schema.holds_pixels:
            raise InputError(
                f"The run is on {schema.summary}, not on image files with values from 0 to 255. "
                "Give it files like those that it was trained on."
            )
        self._check_depth(schema)
        for name, content in self._files():
            with _opened(name, content) as image:
                yield as_pixels(image, schema, self._bit_depth)[None]

    def identities(self) -> Iterable[bytes]:
        return (content for _, content in self._files())

    def _check_depth(self, schema: DataSchema) -> None:
        survey = self._survey
        is_black = self.deep and survey.levels is not None and survey.levels.stop <= _BLACK
        if survey.deep_colour and (schema.deep or is_black or self._bit_depth not in (None, 16)):
            raise InputError(
                f"{survey.deep_colour} has 16-bit colour, of which only the top 8 bits can be "
                "read, and these images need more. Save them with 8 bits, or in an .npz."
            )
        if schema.deep and (8 in survey.depths or self._bit_depth not in (None, 16)):
            raise InputError(
                "Images of 8 bits, or scaled to 8, do not match 16-bit ones that use only part of "
                f"their range. A run on both needs data.bit_depth from its start. {_SAY_DEPTH}"
            )
        if is_black and not schema.deep:
            raise InputError(f"These 16-bit images are black on the run's scale. {_SAY_DEPTH}")

    @cached_property
    def _survey(self) -> _Survey:
        sizes, channels, depths, deep_colour = [], [], set(), None
        counts = np.zeros(256, np.int64)
        for name, content in self._files():
            with _opened(name, content) as image:
                is_grey = image.mode in _DEEP_MODES
                is_colour = not is_grey and bool(re.search(";16[BLN]", str(image.tile[:1])))
                channels.append(1 if image.mode in _GREY_MODES else 3)
                sizes.append(_upright_size(image))
                depths.add(16 if is_grey or is_colour else 8)
                if is_grey or is_colour:
                    top = _values(image, 16) >> 8 if is_grey else np.asarray(image)[..., :3]
                    counts += np.bincount(top.ravel(), minlength=256)
                deep_colour = name if is_colour else deep_colour
        low, high = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.01, 0.99]))
        levels = range(low, high + 1) if counts.any() else None
        return _Survey(sizes, channels, levels, depths, deep_colour)


def natural_shape(channels: int, sizes: list[tuple[int, int]]) -> tuple[int, int, int]:
    """Small images of one (height, width) keep it. Others become small squares."""
    if len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_KEPT_SIDE:
        return channels, *sizes[0]
    side = min(_DEFAULT_SIDE, statistics.median_high(max(size) for size in sizes))
    return channels, side, side


def as_pixels(image: Image.Image, schema: DataSchema, bit_depth: int | None = None) -> Array:
    """Values from 0 to 255. They are whole, except for a 16-bit image in a `deep` schema."""
    channels, height, width = shape = schema.input_shape
    image.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes far faster when reduced
    _check_size(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("F", *_DEEP_MODES):
        bits = bit_depth or 16
        values = _values(image, bits)
        if schema.deep:
            fine = Image.fromarray(values.astype(np.float32) / 257)
            fine = fine.resize((width, height), Image.Resampling.BILINEAR)
            return np.broadcast_to(np.asarray(fine), shape)
        image = Image.fromarray((values >> (bits - 8)).astype(np.uint8))  # `convert` would clip
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    if backbone := schema.backbone:
        image = image.resize((width, height), backbone.resample, _middle(image, backbone.crop))
    else:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _middle(image: Image.Image, share: float | None) -> tuple[float, float, float, float] | None:
    if share is None:
        return None
    half, x, y = share * min(image.size) / 2, image.width / 2, image.height / 2
    return x - half, y - half, x + half, y + half


def _values(image: Image.Image, bits: int) -> Array:
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its values are neither 8-bit nor 16-bit; put them in an .npz")
    if int(values.max()) >> bits:
        raise ValueError(f"it has values past the {bits} bits of data.bit_depth")
    return values


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels; the limit is {limits.IMAGE_PIXELS:,}"
        )


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Looking for a PNG's EXIF would decode it, and a square is the same either way.
    # Pillow gives a TIFF's size upright.
    may_turn = image.width != image.height and image.format != "TIFF"
    turned = may_turn and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (image.width, image.height) if turned else (image.height, image.width)


def _has_pages(image: Image.Image) -> bool:
    """A thumbnail is no page, and nor is a phone's second picture, such as a depth map."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    width = image.width
    image.seek(1)
    is_reduced = image.width <= width * 0.6
    image.seek(0)
    return not is_reduced


@contextmanager
def _opened(name: str, content: bytes) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(io.BytesIO(content)) as image:
            if image.format not in ("JPEG", "MPO"):  # these are reduced as they are decoded
                _check_size(image)
            if _has_pages(image):
                raise InputError(
                    f"{name} has several pages or frames. Save each as a file of its own, or put "
                    "the stacks in an .npz and set data.layout=volumes."
                )
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{name} is no image that can be read. Save it as PNG or JPEG.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {name}: {error}. Fix or remove it.") from None
