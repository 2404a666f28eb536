import numpy as np
import pytest

from fedmix_common.data.cache import cached_arrays, open_tensor
from fedmix_common.errors import StorageError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def save(*values):
    return lambda folder: np.save(folder / "x.npy", np.array(values))


def read(key, build):
    return open_tensor(cached_arrays(key, build) / "x.npy")


@pytest.mark.filterwarnings("error")
def test_a_key_is_built_once_and_writes_never_reach_the_file():
    read("key", save(1, 2)).zero_()
    assert read("key", save(3)).tolist() == [1, 2]
    assert read("other", save(3)).tolist() == [3]


def test_a_failed_build_leaves_nothing(tmp_path):
    def run_out_of_room(folder):
        save(1)(folder)
        raise OSError(28, "No space left on device")

    with pytest.raises(StorageError, match=r"No space left.*XDG_CACHE_HOME"):
        cached_arrays("key", run_out_of_room)
    assert not list(tmp_path.rglob("*.npy"))
    assert read("key", save(2)).tolist() == [2]


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_an_entry_with_a_lost_or_cut_file_is_built_again(damage):
    damage(cached_arrays("key", save(1)) / "x.npy")
    assert read("key", save(2)).tolist() == [2]
