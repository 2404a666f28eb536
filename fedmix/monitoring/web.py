"""The monitor's HTTP server, which only reads."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from fedmix.monitoring.access import LocalAccess, TokenAccess
from fedmix_common.errors import ConflictError
from fedmix_common.wire.address import Address

log = logging.getLogger("fedmix")
Answer = Callable[[str], tuple[str, bytes] | None]
Access = LocalAccess | TokenAccess


@contextmanager
def serving_http(address: Address, access: Access, answer: Answer) -> Iterator[Address]:
    """Serve until the block ends. Yields the address, with the port that it got."""
    try:
        server = _Server(address, access, answer)
    except OSError as error:
        raise ConflictError(
            f"Cannot serve the live page on {address}: {error.strerror}. "
            "Choose another address with --monitor."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield address._replace(port=server.server_address[1])
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, access: Access, answer: Answer) -> None:
        self.access, self.answer = access, answer
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(tuple(address), _Handler)  # type: ignore[arg-type]
        if access.tls:  # each handshake is left to its own thread, so a slow one blocks nobody
            self.socket = access.tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A request to the monitor failed.", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        access = self.server.access
        if not access.allows({name.lower(): value for name, value in self.headers.items()}):
            if access.tls:
                self._send(HTTPStatus.UNAUTHORIZED, "text/plain", b"Give the token as password.\n")
            else:
                self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Use 127.0.0.1 or localhost.\n")
        elif found := self.server.answer(self.path.partition("?")[0]):
            self._send(HTTPStatus.OK, *found)
        else:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", b"Try /, /status.json or /metrics.\n")

    def _send(self, code: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if code == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="fedmix"')
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would bury the run's own."""
