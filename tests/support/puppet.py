"""Both ends of the protocol, driven by hand, to play peers that misbehave."""

import queue
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import FlatTensors, size_of
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.chunks import chunks_of, manifest_of, read_manifest
from fedmix_common.wire.invite import Invite


def channel_to(invite):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if not invite.tls:
        return grpc.insecure_channel(invite.address, options)
    options.append(("grpc.ssl_target_name_override", invite.certificate_name))
    credentials = grpc.ssl_channel_credentials(invite.ca.encode())
    return grpc.secure_channel(invite.address, credentials, options)


def read_tensors(manifest, header, messages):
    layout, content = read_manifest(manifest, 2**32), bytearray(header.chunk)
    while len(content) < size_of(layout):
        content += next(messages).chunk
    return unpack(FlatTensors(layout, np.frombuffer(content, np.uint8)))


class PuppetWorker:
    def __init__(self, invite, **hello):
        self.held = {}
        self.shipments = []
        self._outbox = queue.SimpleQueue()
        self._channel = channel_to(invite)
        stub = fedmix_pb2_grpc.CoordinatorStub(self._channel)
        self.messages = stub.Work(
            iter(self._outbox.get, None), metadata=invite.metadata, timeout=120
        )
        self.send(hello=pb.Hello(**{"instance": secrets.token_hex(), "name": "puppet", **hello}))

    def send(self, **body):
        self._outbox.put(pb.WorkerMessage(**body))

    def ready(self, **fields):
        self.send(ready=pb.Ready(**fields))
        return self

    def next(self, *kinds):
        """The next message of one of these kinds, keeping the models and pools that come first."""
        for message in self.messages:
            kind = message.WhichOneof("body")
            if kind in ("model", "pool"):
                self.held[kind] = read_tensors(getattr(message, kind), message, self.messages)
                self.shipments.append(kind)
            if kind in kinds:
                return getattr(message, kind)
            assert kind != "finish", message
        raise AssertionError("the stream ended")

    def answer(self, task, tensors, cut=None, **fields):
        flat = pack(tensors)
        if task.kind == pb.Task.MEANS:  # all are the first client's
            fields.setdefault("means", [len(tensors["y"])] + [0] * (len(task.clients) - 1))
        self.send(result=pb.Result(id=task.id, manifest=manifest_of(flat.layout), **fields))
        for chunk in chunks_of(FlatTensors(flat.layout, flat.buffer[:cut])):
            self.send(chunk=chunk)

    def close(self):
        self._outbox.put(None)
        self._channel.close()


class PuppetCoordinator:
    """Hands each connection to the test, as a queue to send on and an iterator to read."""

    def __init__(self, invite_path):
        self.connections = queue.SimpleQueue()
        self._outboxes = []
        self._server = grpc.server(ThreadPoolExecutor(4))
        fedmix_pb2_grpc.add_CoordinatorServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        Invite(address=f"127.0.0.1:{port}", tls=False, ca="", token="t").write(invite_path)

    def Work(self, requests, context):
        self._outboxes.append(outbox := queue.SimpleQueue())
        self.connections.put((outbox, (each for each in requests if each.ByteSize())))  # no pulses
        yield from iter(outbox.get, None)

    def accept(self):
        self._outbox, self.messages = self.connections.get(timeout=60)
        return next(self.messages).hello

    def send(self, **body):
        self._outbox.put(pb.CoordinatorMessage(**body))

    def hang_up(self):
        self._outbox.put(None)

    def close(self):
        for outbox in self._outboxes:
            outbox.put(None)
        self._server.stop(None).wait()
