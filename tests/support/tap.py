"""A link that reads the protocol as it passes, so that a fault can strike at a chosen message."""

import socket
import threading
from contextlib import suppress

from fedmix_common.wire import fedmix_pb2 as pb

_PREFACE, _FRAME_HEADER, _MESSAGE_HEADER = 24, 9, 5  # bytes, in HTTP/2 and in gRPC


class Tap:
    """Calls `on_message` before it passes each message on. For plain text on loopback."""

    def __init__(self, port, on_message):
        self._port, self._on_message = port, on_message
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far, pb.WorkerMessage), (far, near, pb.CoordinatorMessage)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, kind):
        unread = b""
        with suppress(OSError), source.makefile("rb") as stream:
            if kind is pb.WorkerMessage:
                sink.sendall(stream.read(_PREFACE))
            while len(header := stream.read(_FRAME_HEADER)) == _FRAME_HEADER:
                payload = stream.read(int.from_bytes(header[:3]))
                unread += payload if header[3] == 0 else b""  # a DATA frame
                while len(unread) >= (end := _MESSAGE_HEADER + int.from_bytes(unread[1:5])):
                    self._on_message(kind.FromString(unread[_MESSAGE_HEADER:end]))
                    unread = unread[end:]
                sink.sendall(header + payload)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Steps:
    """Names the messages of one link, such as "hello", "model" or "TRAIN UPLOAD result"."""

    def __init__(self):
        self._sum = self._task = None

    def of(self, message):
        body = message.WhichOneof("body")
        if body == "task":
            kind = pb.Task.Kind.Name(message.task.kind)
            if kind in ("UPLOAD", "OPEN"):
                self._task = f"{self._sum} {kind}"
            else:
                self._sum = self._task = kind
        if body in ("task", "result"):
            return f"{self._task} {body}"
        return message.payload.name if body == "payload" else body
