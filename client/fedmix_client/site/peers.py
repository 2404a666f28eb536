"""Whom a site takes to be the other sites: those that its owner lists, or those it met first."""

import codecs
import re
import shlex
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from fedmix_client.site.secret import locked_state, site_secret
from fedmix_common.errors import InputError, MembershipError
from fedmix_common.masking.keys import Identity
from fedmix_common.storage import state_dir, write_atomically

_LINE = re.compile(r"ed25519:([0-9a-f]{64})\s+(.+)")


class Peers:
    def __init__(self, listed: Path | None) -> None:
        self._path = listed
        self._listed = read_peers(listed) if listed else None
        self._checked: dict[str, bytes] = {}

    def check(self, members: Mapping[str, bytes]) -> None:
        """Raise unless each name has the identity that it should, and remember the new ones."""
        identities = {_plain(name): identity for name, identity in members.items()}
        if len(identities) < len(members) or not all(n and n.isprintable() for n in identities):
            raise MembershipError("The coordinator names sites that cannot be told apart.")
        if identities.items() <= self._checked.items():
            return
        with locked_state("peers"):
            known = _remembered()
            for name, identity in identities.items():
                if self._listed is not None and self._listed.get(name) != identity:
                    raise MembershipError(
                        f"The coordinator would sum this site's values with those of {name!r}, "
                        f"but {self._path} does not list that site with that identity. If its "
                        "owner confirms this line, put it there: " + peer_line(name, identity)
                    )
                if self._listed is None and known.get(name, identity) != identity:
                    raise MembershipError(
                        f"{name!r} has another identity than when this site last met it. It has "
                        "lost its state folder, or someone is posing as it. If its owner confirms "
                        "the line, run: fedmix identity --accept "
                        + shlex.quote(peer_line(name, identity))
                    )
            _remember(known, identities)
        self._checked |= identities


def own_identity(name: str) -> Identity:
    return Identity.of(site_secret(), name)


def peer_line(name: str, identity: bytes) -> str:
    return f"ed25519:{identity.hex()} {name}"


def accept_peer(line: str) -> str:
    """Remember the line's identity in place of any other, and return its name."""
    name, identity = _parse(line, "--accept")
    with locked_state("peers"):
        _remember(_remembered(), {name: identity})
    return name


def read_peers(path: Path) -> dict[str, bytes]:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith(codecs.BOM_UTF16_LE)  # as PowerShell's > writes
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the peers in {path}: {error}.") from None
    peers: dict[str, bytes] = {}
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            name, identity = _parse(line, f"Line {number} of {path}")
            if peers.setdefault(name, identity) != identity:
                raise InputError(f"{path} gives {name!r} two identities. Keep only the right one.")
    if not peers:
        raise InputError(f"{path} lists no site. Put each site's `fedmix identity` line in it.")
    return peers


def _parse(line: str, where: str) -> tuple[str, bytes]:
    if not (match := _LINE.fullmatch(line.strip())):
        raise InputError(f"{where} is not a line that `fedmix identity` prints.")
    return _plain(match[2]), bytes.fromhex(match[1])


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _remembered() -> dict[str, bytes]:
    path = state_dir() / "peers"
    return read_peers(path) if path.exists() else {}


def _remember(known: dict[str, bytes], identities: Mapping[str, bytes]) -> None:
    if not identities.items() <= known.items():
        lines = (peer_line(*peer) + "\n" for peer in (known | dict(identities)).items())
        write_atomically(state_dir() / "peers", "".join(lines), secret=True)
