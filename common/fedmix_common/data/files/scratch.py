"""Arrays that live on disk, so that data may be larger than memory."""

import math
import shutil
import tempfile
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.errors import StorageError
from fedmix_common.storage import cache_dir


def scratch_file(size: int = 0) -> IO[bytes]:
    """A file with no name, so that no copy of private records outlives the process."""
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        require_space(size)
        return tempfile.TemporaryFile(dir=cache_dir())  # the system's temp folder may be in memory
    except OSError as error:
        raise StorageError(
            f"Cannot write in {cache_dir()}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 2**24:
        return np.empty(shape, dtype)
    with scratch_file(size) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def require_space(size: int) -> None:
    if size > shutil.disk_usage(cache_dir()).free / 2:
        raise StorageError(
            f"The decoded records need {size / 1e9:.1f} GB, over half of the free space in "
            f"{cache_dir()}. Use a smaller data.image_size, or set XDG_CACHE_HOME."
        )
