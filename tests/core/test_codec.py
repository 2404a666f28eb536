import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import ITEM_BYTES, MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import chunks_of, header_of, read_layout, receive_tensors


def over_the_wire(tensors, edit=lambda chunks: chunks):
    flat = pack(tensors)
    header = pb.Payload.FromString(header_of("update", flat.layout).SerializeToString())
    chunks = iter(edit(list(chunks_of(flat))))

    async def next_chunk():
        return next(chunks, b"")

    return unpack(asyncio.run(receive_tensors(read_layout(header), next_chunk)))


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().contiguous().view(torch.uint8).tolist()


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(list(ITEM_BYTES)))
    shape = torch.Size(draw(st.lists(st.integers(0, 3), max_size=3)))
    size = shape.numel() * ITEM_BYTES[dtype]
    raw = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))), dtype=torch.uint8)
    if not size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return (raw % 2 if dtype == "bool" else raw).view(getattr(torch, dtype)).view(shape)


@given(st.dictionaries(st.text(max_size=5), tensors(), max_size=5))
def test_any_tensors_come_back_bit_for_bit(sent):
    received = over_the_wire(sent)
    assert {k: bits(v) for k, v in received.items()} == {k: bits(v) for k, v in sent.items()}


def test_tied_strided_and_large_tensors_come_back():
    weight = torch.randn(1200, 1000)
    sent = {"a": weight, "tied": weight, "turned": weight.T[::2]}
    assert all(torch.equal(sent[name], tensor) for name, tensor in over_the_wire(sent).items())


@pytest.mark.parametrize(
    ("edit", "message"),
    [(lambda chunks: [chunks[0][:-1]], "1 bytes short"), (lambda c: [c[0] + b"x"], "more bytes")],
)
def test_a_stream_of_the_wrong_length_is_refused(edit, message):
    with pytest.raises(MalformedError, match=message):
        over_the_wire({"a": torch.ones(3)}, edit)


def test_the_decoder_survives_fuzzing_under_a_memory_cap():
    fuzzer = Path(__file__).with_name("fuzz_decoder.py")
    done = subprocess.run([sys.executable, fuzzer, "20000"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    accepted, refused = map(int, done.stdout.split())
    assert min(accepted, refused) > 1000
