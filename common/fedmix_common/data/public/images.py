"""Finds out which layout a copy of an image set has, and reads it through the cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedmix_common.data.cache import files_key
from fedmix_common.data.corpus import Corpus, Decoded
from fedmix_common.data.leaf import leaf_files, read_leaf
from fedmix_common.data.partitions import draw_owners
from fedmix_common.data.public import originals, parquet
from fedmix_common.data.public.catalogue import ImageSet
from fedmix_common.data.public.hub import download
from fedmix_common.data.public.store import cached_images
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment


def read_images(wanted: ImageSet, path: Path | None, experiment: Experiment) -> Corpus:
    path = path or download(wanted.hub)
    schema = DataSchema(
        kind="image", input_shape=wanted.shape, classes=wanted.classes, bounds=(0, 255)
    )

    def cached(files: list[Path], read: Callable[[], Decoded], part: object = None) -> Corpus:
        key = f"{wanted.name}/{files_key(files)}/{part}"
        return cached_images(key, schema, lambda: _checked(read(), wanted, path))

    for find, read in originals.LAYOUTS.get(wanted.name, ()):
        if files := find(wanted, path):
            return cached(files, lambda: read(wanted, files))  # noqa: B023
    if files := parquet.find(path):
        owners = None
        if wanted.owner_column and experiment.partition.kind == "natural":
            sizes = parquet.owner_sizes(wanted, files)
            owners = draw_owners(sizes, experiment.partition, experiment.partition_seed)
        return cached(files, lambda: parquet.read_images(wanted, files, owners), owners)
    train, test = leaf_files(path)
    if train and wanted.owner_column:
        return cached(train + test, lambda: read_leaf(path))
    other = "LEAF's JSON" if wanted.owner_column else "torchvision's folder"
    raise InputError(
        f"{path} holds no copy of {wanted.name}. Give its Hugging Face Parquet files or {other}, "
        "or give no path, to download it."
    )


def _checked(images: Decoded, wanted: ImageSet, path: Path) -> Decoded:
    problem = None
    if images.x.ndim != 4 or images.x.dtype != np.uint8:
        problem = "it does not hold images with 8-bit pixels scaled to [0, 1]"
    elif images.is_test.all():
        problem = "it has no training records"
    elif not wanted.owner_column and not images.is_test.any():
        problem = "it has no test records; give the folder with both the train and the test files"
    elif images.x.shape[1:] != wanted.shape:
        problem = f"its images have the shape {images.x.shape[1:]}, not {wanted.shape}"
    elif len(images.x) != len(images.y):
        problem = f"it has {len(images.x):,} images and {len(images.y):,} labels"
    elif (
        images.y.dtype.kind not in "iuf" or not np.isin(images.y, range(len(wanted.classes))).all()
    ):
        problem = f"its labels are not all numbers from 0 to {len(wanted.classes) - 1}"
    if problem:
        raise InputError(f"{path} is not a usable copy of {wanted.name}: {problem}.")
    return images
