"""Image files of any size, mode and orientation, as arrays of one shape."""

import io
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedmix_common.data.files.contents import Array, Contents, Inputs, Named, Request
from fedmix_common.data.files.listing import part_of
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError

SUFFIXES = ".png .jpg .jpeg .jfif .webp .bmp .gif .tif .tiff .avif .ppm .pgm .heic"
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_LARGEST_KEPT_SIDE = 128
_DEFAULT_SIDE = 64


class Pictures(Inputs):
    kind = "image"
    pixels = True

    def __init__(self, count: int, files: Callable[[], Iterable[tuple[str, bytes]]]) -> None:
        self._count = count
        self._files = files  # each one's name for messages, and its content

    def __len__(self) -> int:
        return self._count

    @cached_property
    def shape(self) -> tuple[int, ...]:
        sizes, channels = [], 1
        for name, content in self._files():
            with _opened(name, content) as image:
                sizes.append(_upright_size(image))
                channels = max(channels, 1 if image.mode in _GREY_MODES else 3)
        return natural_shape(channels, sizes)

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        if not schema.holds_pixels:
            raise InputError(
                f"The run is on {schema.summary}, not on image files with values from 0 to 255. "
                "Give it files like those that it was trained on."
            )
        for name, content in self._files():
            with _opened(name, content) as image:
                yield as_pixels(image, schema.input_shape)[None]

    def identities(self) -> Iterable[bytes]:
        return (content for _, content in self._files())


def read_images(root: Path, files: list[Path], request: Request) -> Contents:
    """Each image's class is its folder, directly below the root or its train or test part."""
    inputs = Pictures(len(files), lambda: ((str(file), file.read_bytes()) for file in files))
    labels = _labels(root, files) if request.labelled else None
    return Contents(inputs, labels, [1] * len(files))


def natural_shape(channels: int, sizes: list[tuple[int, int]]) -> tuple[int, int, int]:
    """Small images of one (height, width) keep it. Others become small squares."""
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_KEPT_SIDE:
        return channels, *sizes[0]
    side = min(_DEFAULT_SIDE, statistics.median_high(max(size) for size in sizes))
    return channels, side, side


def as_pixels(image: Image.Image, shape: tuple[int, ...]) -> Array:
    channels, height, width = shape
    image.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes far faster when reduced
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its values are neither 8-bit nor 16-bit; put them in an .npz")
        image = Image.fromarray((values >> 8).astype(np.uint8))  # `convert` would clip them
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return resized.reshape(height, width, channels).transpose(2, 0, 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Looking for a PNG's EXIF would decode it, and a square is the same either way.
    turned = image.width != image.height and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (image.width, image.height) if turned else (image.height, image.width)


def _labels(root: Path, files: list[Path]) -> Named:
    places = [_folders_of(root, file) for file in files]
    labels = Named.of(folders[0] for folders in places)
    if len(labels.names) == 1 and len({folders[1] for folders in places if folders[1:]}) > 1:
        raise InputError(
            f"All images in {root} are in subfolders of {labels.names[0]!r}. If those are the "
            "classes, give that folder's path. If it is one class, move its images up into it."
        )
    return labels


def _folders_of(root: Path, file: Path) -> tuple[str, ...]:
    folders = file.relative_to(root).parts[:-1]
    if folders and part_of(folders[0]) and [*map(str.lower, folders)] != ["train"]:  # the vehicle
        folders = folders[1:]
    if not folders:
        raise InputError(f"{file} is in no class's folder. Lay images out as CLASS/image.png.")
    return folders


@contextmanager
def _opened(name: str, content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content)) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{name} is no image that can be read. Save it as PNG or JPEG.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {name}: {error}. Fix or remove it.") from None
