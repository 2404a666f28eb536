"""A bundle as a manifest and chunks, and back."""

from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache
from typing import TypeVar

from fedmix_common.tensors.flat import FlatTensors, Layout, MalformedError, Spec, check_layout
from fedmix_common.wire import fedmix_pb2 as pb

Message = TypeVar("Message", pb.WorkerMessage, pb.CoordinatorMessage)

CHUNK_BYTES = 2**19  # larger and smaller chunks were both slower


@lru_cache(maxsize=4)
def manifest_of(layout: Layout) -> pb.Manifest:
    specs = [pb.TensorSpec(name=name, dtype=dtype, shape=shape) for name, dtype, shape in layout]
    return pb.Manifest(tensors=specs)


def chunks_of(flat: FlatTensors) -> Iterator[bytes]:
    for start in range(0, len(flat.buffer), CHUNK_BYTES):
        yield flat.buffer[start : start + CHUNK_BYTES].tobytes()


def messages_of(header: Message, flat: FlatTensors) -> Iterator[Message]:
    """The first chunk rides with the header, so that a small model is one message."""
    chunks = chunks_of(flat)
    header.chunk = next(chunks, b"")
    yield header
    for chunk in chunks:
        yield type(header)(chunk=chunk)


def read_manifest(manifest: pb.Manifest, most_bytes: int) -> Layout:
    return _checked_layout(manifest.SerializeToString(), most_bytes)


@lru_cache(maxsize=4)  # a run's manifests repeat
def _checked_layout(manifest: bytes, most_bytes: int) -> Layout:
    specs = pb.Manifest.FromString(manifest).tensors
    layout = tuple(Spec(spec.name, spec.dtype, tuple(spec.shape)) for spec in specs)
    check_layout(layout, most_bytes)
    return layout


async def receive_tensors(
    layout: Layout, next_chunk: Callable[[], Awaitable[bytes]], chunk: bytes = b""
) -> FlatTensors:
    """Fill a bundle from `chunk` on. `next_chunk` gives no bytes for anything but a chunk."""
    flat = FlatTensors.empty(layout)
    unfilled = flat.buffer.data
    while True:
        if len(chunk) > len(unfilled):
            raise MalformedError("the stream holds more bytes than its manifest lists")
        unfilled[: len(chunk)] = chunk
        if not (unfilled := unfilled[len(chunk) :]):
            return flat
        if not (chunk := await next_chunk()):
            raise MalformedError(f"the stream was cut {len(unfilled):,} bytes short")


def bare_chunk(message: Message) -> bytes:
    """The message's chunk, unless it begins something else."""
    return b"" if message.WhichOneof("body") else message.chunk
