import gc

import pytest
import torch

from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import ITEM_BYTES
from fedmix_common.updates.state import GlobalState
from fedmix_server.storage.checkpoints import Checkpoints


def test_saving_leaves_nothing_for_the_garbage_collector(tmp_path):
    state = GlobalState(1, pack({f"w{n}": torch.ones(3) for n in range(20)}))
    Checkpoints(tmp_path).save(state)
    gc.collect()
    gc.disable()
    try:
        Checkpoints(tmp_path).save(state)
        assert gc.collect(0) < 20
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_every_dtype_and_stride_comes_back(tmp_path, dtype):
    grid = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    weights = {"grid": grid, "scalar": grid[1, 1], "empty": grid[:0]}
    velocity = {"grid": torch.arange(6.0).reshape(3, 2).T}
    Checkpoints(tmp_path).save(GlobalState(7, pack(weights), velocity))
    state = Checkpoints(tmp_path).newest()
    torch.testing.assert_close(unpack(state.weights), weights, rtol=0, atol=0)
    torch.testing.assert_close(state.velocity, velocity, rtol=0, atol=0)
