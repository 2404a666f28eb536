"""Who may read the monitor: anyone on this machine, or else whoever has its token, over TLS."""

import base64
import secrets
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedmix_common.errors import InputError
from fedmix_common.storage import write_atomically
from fedmix_common.wire.address import Address
from fedmix_server.trust.certificates import Identity
from fedmix_server.trust.secrets import digest


class LocalAccess:
    tls = None

    def allows(self, headers: Mapping[str, str]) -> bool:
        """A web page elsewhere can point its own host name at loopback, so refuse other names."""
        with suppress(InputError):
            return Address.parse(headers.get("host", "")).is_loopback
        return False


class TokenAccess:
    def __init__(self, folder: Path, identity: Identity) -> None:
        self.token_file = folder / "token"
        if not self.token_file.exists() or not self.token_file.read_text().strip():
            write_atomically(self.token_file, secrets.token_urlsafe(32), secret=True)
        self._digest = digest(self.token_file.read_text().strip())
        write_atomically(folder / "ca.pem", identity.ca)
        pair = f"{identity.key}\n{identity.certificate}"
        write_atomically(folder / "identity.pem", pair, secret=True)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(folder / "identity.pem")

    def allows(self, headers: Mapping[str, str]) -> bool:
        """Prometheus sends the token as a bearer's, and a browser as a password."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                token = base64.b64decode(token).decode().partition(":")[2]
        return digest(token) == self._digest
