"""A payload as a header and chunks, and back."""

from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache
from typing import TypeVar

from fedmix_common import limits
from fedmix_common.tensors.flat import FlatTensors, Layout, MalformedError, Spec, check_layout
from fedmix_common.wire import fedmix_pb2 as pb

Message = TypeVar("Message", pb.WorkerMessage, pb.CoordinatorMessage)

CHUNK_BYTES = 2**19  # larger and smaller chunks were both slower


@lru_cache(maxsize=8)
def header_of(name: str, layout: Layout) -> pb.Payload:
    specs = [pb.TensorSpec(name=spec.name, dtype=spec.dtype, shape=spec.shape) for spec in layout]
    return pb.Payload(name=name, tensors=specs)


def chunks_of(flat: FlatTensors) -> Iterator[bytes]:
    for start in range(0, len(flat.buffer), CHUNK_BYTES):
        yield flat.buffer[start : start + CHUNK_BYTES].tobytes()


def messages_of(header: Message, *payloads: FlatTensors) -> Iterator[Message]:
    """The first chunk rides with the header, so that a small model is one message."""
    chunks = (chunk for flat in payloads for chunk in chunks_of(flat))
    header.chunk = next(chunks, b"")
    yield header
    for chunk in chunks:
        yield type(header)(chunk=chunk)


def read_layout(header: pb.Payload) -> Layout:
    return _checked_layout(header.SerializeToString())


@lru_cache(maxsize=8)  # a run's headers repeat
def _checked_layout(content: bytes) -> Layout:
    header = pb.Payload.FromString(content)
    if header.name not in limits.PAYLOAD_BYTES:
        raise MalformedError(f"{header.name[:40]!r} is no kind of payload")
    layout = tuple(Spec(spec.name, spec.dtype, tuple(spec.shape)) for spec in header.tensors)
    check_layout(layout, limits.PAYLOAD_BYTES[header.name])
    return layout


async def receive_tensors(
    layout: Layout, next_chunk: Callable[[], Awaitable[bytes]], chunk: bytes = b""
) -> FlatTensors:
    """Fill the tensors from `chunk` on. `next_chunk` gives no bytes for anything but a chunk."""
    flat = FlatTensors.empty(layout)
    unfilled = flat.buffer.data
    while True:
        if len(chunk) > len(unfilled):
            raise MalformedError("the stream holds more bytes than its header lists")
        unfilled[: len(chunk)] = chunk
        if not (unfilled := unfilled[len(chunk) :]):
            return flat
        if not (chunk := await next_chunk()):
            raise MalformedError(f"the stream was cut {len(unfilled):,} bytes short")


def bare_chunk(message: Message) -> bytes:
    """The message's chunk, unless it begins something else."""
    return b"" if message.WhichOneof("body") else message.chunk
