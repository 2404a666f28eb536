"""Feeds damaged headers and chunks to the decoder, with 64 MB of memory to spare."""

import asyncio
import random
import resource
import sys
from pathlib import Path

from google.protobuf.message import DecodeError

from fedmix_common import limits
from fedmix_common.tensors.codec import runs, unpack
from fedmix_common.tensors.flat import ITEM_BYTES, MalformedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.chunks import read_layout, receive_tensors

SIZES = [0, 1, 1, 2, 2, 3, 7, 2**20, 2**31, 2**32, 2**63, 2**64 - 1]


def damaged_header(rng):
    specs = [
        pb.TensorSpec(
            name=rng.choice("abcdefgh"),
            dtype=rng.choice([*ITEM_BYTES, "complex64"]),
            shape=rng.choices(SIZES, k=rng.choice([0, 1, 1, 2, 3, 70])),
        )
        for _ in range(rng.randrange(4))
    ]
    content = bytearray(pb.Payload(name="update", tensors=specs).SerializeToString())
    for _ in range(rng.choice([0, 0, 1, 4]) if content else 0):
        content[rng.randrange(len(content))] = rng.randrange(256)
    return pb.Payload.FromString(bytes(content))


async def fuzz(cases):
    rng, accepted = random.Random(0), 0

    async def next_chunk():
        return rng.randbytes(rng.choice([0, 1, 1, 1, 2, 4, 8, 4096]))

    for _ in range(cases):
        try:
            flat = await receive_tensors(read_layout(damaged_header(rng)), next_chunk)
        except (MalformedError, DecodeError):
            continue
        assert sum(tensor.nbytes for tensor in unpack(flat).values()) == len(flat.buffer)
        assert sum(run.nbytes for run in runs(flat)) == len(flat.buffer)
        accepted += 1
    print(accepted, cases - accepted)


limits.PAYLOAD_BYTES.update(dict.fromkeys(limits.PAYLOAD_BYTES, 2**24))
if sys.platform == "linux":
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**26
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
asyncio.run(fuzz(int(sys.argv[1])))
