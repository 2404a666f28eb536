"""Both ends of the protocol, driven by hand, to play peers that misbehave."""

import queue
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from fedmix_common.masking.addend import Addend
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import FlatTensors, size_of
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.chunks import chunks_of, header_of, read_layout
from fedmix_common.wire.invite import Invite
from support.sums import site


def channel_to(invite):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if not invite.tls:
        return grpc.insecure_channel(invite.address, options)
    options.append(("grpc.ssl_target_name_override", invite.certificate_name))
    credentials = grpc.ssl_channel_credentials(invite.ca.encode())
    return grpc.secure_channel(invite.address, credentials, options)


def read_tensors(header, first, messages):
    layout, content = read_layout(header), bytearray(first.chunk)
    while len(content) < size_of(layout):
        content += next(messages).chunk
    return unpack(FlatTensors(layout, np.frombuffer(content, np.uint8)))


class PuppetWorker:
    def __init__(self, invite, **hello):
        self.held = {}
        self.received = []  # the names of the payloads, in order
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
        """The next message of one of these kinds, keeping the payloads that come first."""
        for message in self.messages:
            kind = message.WhichOneof("body")
            if kind == "payload":
                name = message.payload.name
                self.held[name] = read_tensors(message.payload, message, self.messages)
                self.received.append(name)
            if kind == "welcome":
                self._name = message.welcome.name
            if kind == "task" and message.task.kind == pb.Task.STATISTICS:
                self.answer_with_no_scores(message.task, self._name)  # an offer of no records
            elif kind in kinds:
                return getattr(message, kind)
            assert kind != "finish", message
        raise AssertionError("the stream ended")

    def no_change(self):
        """The update of a client that has left the model as it was."""
        return {name: tensor.new_zeros(tensor.shape) for name, tensor in self.held["model"].items()}

    def answer(self, task, tensors, cut=None, more=(), **fields):
        """`tensors` are the means or the update. `more` has other payloads, as pairs."""
        name = {pb.Task.MEANS: "means", pb.Task.EVALUATE: "scores"}.get(task.kind, "update")
        flats = [(name, pack(own)) for name, own in ((name, tensors), *more)]
        if task.kind == pb.Task.MEANS:  # all are the first client's
            fields.setdefault("means", [len(tensors["y"])] + [0] * (len(task.clients) - 1))
        headers = [header_of(name, flat.layout) for name, flat in flats]
        self.send(result=pb.Result(id=task.id, payloads=headers, **fields))
        for _, flat in flats:
            for chunk in chunks_of(FlatTensors(flat.layout, flat.buffer[:cut])):
                self.send(chunk=chunk)

    def answer_with_no_scores(self, task, name):
        offer = site(name).offer(task, {}, Addend({}, records=0))
        self.send(result=pb.Result(id=task.id, offer=offer))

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
