"""The 1,797 small digits that come with scikit-learn."""

import string
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from fedmix_common.data.cache import files_key
from fedmix_common.data.corpus import Corpus, Decoded
from fedmix_common.data.public.store import cached_images
from fedmix_common.data.schema import DataSchema

_SCHEMA = DataSchema(
    kind="image", input_shape=(1, 8, 8), classes=tuple(string.digits), bounds=(0, 16)
)


def read_digits() -> Corpus:
    # Importing scikit-learn would cost every worker more than the demo's training does.
    bundled = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    file = Path(str(bundled))
    return cached_images(f"digits/{files_key([file])}", _SCHEMA, lambda: _read(file))


def _read(file: Path) -> Decoded:
    table = np.loadtxt(file, delimiter=",").astype(np.uint8)
    return Decoded(table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1], np.zeros(len(table), bool))
