"""Readers of users' own files: image folders, tables, arrays, LEAF JSON and torch Datasets."""

from fedmix_common.data.files.datasets import save_dataset
from fedmix_common.data.files.reading import read_labelled, read_unlabelled
from fedmix_common.data.files.sources import DataSource
from fedmix_common.data.files.splitting import read_for_benchmark

__all__ = [
    "DataSource",
    "read_for_benchmark",
    "read_labelled",
    "read_unlabelled",
    "save_dataset",
]
