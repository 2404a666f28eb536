"""A bundle as a manifest and chunks, and back."""

from collections.abc import Awaitable, Callable, Iterator

from fedmix_common.tensors.bundle import Bundle, Layout, MalformedError, Spec, check_layout
from fedmix_common.wire import fedmix_pb2 as pb

CHUNK_BYTES = 2**19  # larger and smaller chunks were both slower


def manifest_of(layout: Layout) -> pb.Manifest:
    return pb.Manifest(
        tensors=[
            pb.TensorSpec(name=name, dtype=dtype, shape=shape) for name, dtype, shape in layout
        ]
    )


def chunks_of(bundle: Bundle) -> Iterator[bytes]:
    for start in range(0, len(bundle.buffer), CHUNK_BYTES):
        yield bundle.buffer[start : start + CHUNK_BYTES].tobytes()


def read_manifest(manifest: pb.Manifest, most_bytes: int) -> Layout:
    layout = tuple(Spec(spec.name, spec.dtype, tuple(spec.shape)) for spec in manifest.tensors)
    check_layout(layout, most_bytes)
    return layout


async def receive_bundle(layout: Layout, next_chunk: Callable[[], Awaitable[bytes]]) -> Bundle:
    """Fill a bundle from chunks. `next_chunk` gives no bytes for anything but a chunk."""
    bundle = Bundle.empty(layout)
    unfilled = bundle.buffer.data
    while unfilled:
        chunk = await next_chunk()
        if not chunk:
            raise MalformedError(f"the stream was cut {len(unfilled):,} bytes short")
        if len(chunk) > len(unfilled):
            raise MalformedError("the stream holds more bytes than its manifest lists")
        unfilled[: len(chunk)] = chunk
        unfilled = unfilled[len(chunk) :]
    return bundle
