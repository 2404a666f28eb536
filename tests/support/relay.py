"""A TCP link on loopback that can be slow, be cut, or stop forwarding without closing."""

import socket
import threading
import time
from contextlib import suppress

from fedmix_common.wire.address import Address


class Relay:
    def __init__(self, target, bytes_a_second=None, cut_after=None):
        """`cut_after` ends each connection once it has carried that many bytes one way."""
        self.bytes_a_second = bytes_a_second
        self.carried = 0
        self._cut_after = cut_after
        self._target = Address.parse(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open = []
        self._muted = set()
        self._frozen = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def mute(self):
        """Swallow the bytes of the present connections. New ones work."""
        self._muted |= set(self._open)

    def freeze(self):
        """Stop reading the present connections, as a frozen peer does, so that sockets fill up."""
        self._frozen |= set(self._open)

    def cut(self):
        ends, self._open = self._open, []
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def refuse(self):
        """Take no new connections."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def close(self):
        self.refuse()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._open += [near, far]
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        carried = 0
        with suppress(OSError):
            while data := source.recv(2**12 if self.bytes_a_second else 2**16):
                while source in self._frozen and source in self._open:
                    time.sleep(0.1)
                carried += len(data)
                if self._cut_after and carried > self._cut_after:
                    break
                if source not in self._muted:
                    sink.sendall(data)
                    self.carried += len(data)
                if rate := self.bytes_a_second:
                    time.sleep(len(data) / rate)
        if source not in self._muted:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
        source.close()
