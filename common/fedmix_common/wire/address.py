"""HOST:PORT, as users type it."""

import ipaddress
import re
from typing import NamedTuple

from fedmix_common.errors import InputError

DEFAULT_PORT = 8470
_PATTERN = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        match = _PATTERN.fullmatch(text.strip())
        if not match or int(match[3] or 0) > 65535:
            raise InputError(f"{text!r} is not an address. Write HOST:PORT, or [IPV6]:PORT.")
        return cls(match[1] or match[2], int(match[3] or default_port))

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or bool((ip := self._ip()) and ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        return bool((ip := self._ip()) and ip.is_unspecified)

    def check_dialable(self) -> None:
        if self.is_wildcard or not self.port:
            raise InputError(
                f"{self} is an address to listen on, and nobody can dial it. Use the coordinator's "
                "host name or IP address and its port, or 127.0.0.1 on the same machine."
            )

    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
