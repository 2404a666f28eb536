"""The secrets folder. Workers may see its top level; `private/` is the coordinator's alone."""

import hashlib
import secrets
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from fedmix_common.audit import AUDIT_FILE, AuditLog
from fedmix_common.errors import InputError, RefusedError, StorageError
from fedmix_common.storage import write_atomically
from fedmix_common.wire.address import Address
from fedmix_common.wire.invite import FINISHED_MARK, Invite
from fedmix_server.trust.certificates import Identity, make_identity

_LONGEST_NAME = 64
COMMON = "(common)"  # the common invite, in the audit log; no site can have this name
_MOST_TRIES = 60  # logged of one invite in a minute, so that a stranger cannot fill the disk
_NAME_PUNCTUATION = " _.,-'&()\u2019\u00b7\u30fb\u200c\u200d"  # some scripts spell with joiners


def _new_token() -> str:
    return secrets.token_urlsafe(32)


class _Keys(BaseModel):
    version: Literal[1] = 1
    identity: Identity = Field(default_factory=make_identity)
    probe_token: str = Field(default_factory=_new_token)  # good for health checks only
    common_token: str | None = Field(default_factory=_new_token)
    named_tokens: dict[str, str] = {}
    name_owners: dict[str, str] = {}  # the digest of the site key that first used each name
    ended_tokens: dict[str, str] = {}  # by digest, whose invite each was

    def end(self, name: str) -> bool:
        """End the name's invite, or the common one. Returns whether there was one."""
        if name == COMMON:
            token, self.common_token = self.common_token, None
        else:
            token = self.named_tokens.pop(name, None)
        if token:
            self.ended_tokens[digest(token)] = name
        return token is not None


@dataclass(frozen=True)
class Grant:
    """What a token allows."""

    may_work: bool
    name: str | None = None


class Secrets:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.private = folder / "private"
        self.common_invite = folder / "invite.json"
        self.probe_invite = self.private / "probe.json"
        # A coordinator that cannot write it warns and goes on. A site would send nothing.
        self.audit = AuditLog(self.private / AUDIT_FILE, is_required=False)
        self._path = self.private / "keys.json"
        self._grants: dict[str, Grant] = {}
        self._grants_from = b""
        self._ended: dict[str, str] = {}
        self._tries: dict[tuple[str, str], float] = {}  # when each was logged

    def own_identity(self) -> Identity:
        with self._editing() as keys:
            return keys.identity

    def publish(
        self, identity: Identity, *, advertised: Address, local: Address, tls: bool
    ) -> None:
        """Write every invite anew, for the address that the coordinator now has."""
        with self._editing() as keys:
            probe = Invite(
                address=str(local),
                tls=tls,
                ca=identity.ca,
                certificate_name=identity.name,
                token=keys.probe_token,
            )
            template = probe.model_copy(update={"address": str(advertised)})
            template.write(self.private / "template.json")
            for name, token in keys.named_tokens.items():
                self._write_invite(self._named_invite(name), token)
            if keys.common_token:
                self._write_invite(self.common_invite, keys.common_token)
                self.audit.record("invite issued", invite=COMMON)
            probe.write(self.probe_invite)

    def mark_finished(self, finished: bool) -> None:
        if finished:
            write_atomically(self.folder / FINISHED_MARK, "")
        else:
            (self.folder / FINISHED_MARK).unlink(missing_ok=True)

    def issue(self, name: str) -> Path:
        """Give a site its own invite. This ends the common one, and any that the name had."""
        check_name(name := unicodedata.normalize("NFC", name))
        if not self.probe_invite.exists():
            raise InputError("No coordinator has used this folder. Start `fedmix server` first.")
        with self._editing() as keys:
            ended = [each for each in (COMMON, name) if keys.end(each)]
            keys.named_tokens[name] = _new_token()
            self._write_invite(self._named_invite(name), keys.named_tokens[name])
        for each in ended:
            self.audit.record("invite revoked", invite=each)
        self.audit.record("invite issued", invite=name)
        self.common_invite.unlink(missing_ok=True)
        return self._named_invite(name)

    def revoke(self, name: str) -> None:
        name = unicodedata.normalize("NFC", name)
        if not self._path.exists() or name not in self._read().named_tokens:
            raise InputError(
                f"{name!r} has no invite of its own. To shut out a site that has the common "
                "invite, give each of the others a named one."
            )
        with self._editing() as keys:
            keys.end(name)
        self.audit.record("invite revoked", invite=name)
        self._named_invite(name).unlink(missing_ok=True)

    def grants(self) -> dict[str, Grant]:
        """By the digest of each token that is valid now."""
        if (content := self._path.read_bytes()) != self._grants_from:
            keys = self._read()
            grants = {token: Grant(True, name) for name, token in keys.named_tokens.items()}
            grants[keys.probe_token] = Grant(False)
            if keys.common_token:
                grants[keys.common_token] = Grant(True)
            self._grants = {digest(token): grant for token, grant in grants.items()}
            self._ended, self._grants_from = keys.ended_tokens, content
        return self._grants

    def note_try(self, token_digest: str, peer: str) -> None:
        """Log a call that `grants` does not allow: once a minute for an invite and an address."""
        now, invite = time.monotonic(), self._ended.get(token_digest, "(unknown)")
        address = unquote(peer).rpartition(":")[0]
        self._tries = {key: then for key, then in self._tries.items() if now - then < 60}
        # Strangers must not crowd out the try of an invite that once was valid.
        has_room = sum(logged == invite for logged, _ in self._tries) < _MOST_TRIES
        if has_room and (invite, address) not in self._tries:
            self._tries[invite, address] = now
            self.audit.record("invite tried", invite=invite, address=address)

    def bind_name(self, name: str, site_key: str) -> None:
        with self._editing() as keys:
            if keys.name_owners.setdefault(name, digest(site_key)) != digest(site_key):
                raise RefusedError(
                    f"The name {name!r} belongs to another site. Choose another --name, or ask "
                    "for a named invite."
                )

    def _named_invite(self, name: str) -> Path:
        return self.private / "invites" / f"{name}.json"

    def _write_invite(self, path: Path, token: str) -> None:
        Invite.read(self.private / "template.json").model_copy(update={"token": token}).write(path)

    def _read(self) -> _Keys:
        try:
            return _Keys.model_validate_json(self._path.read_bytes())
        except ValidationError:  # its text would quote keys
            raise StorageError(
                f"{self._path} is damaged. Delete it to make new keys; every site then needs a "
                "new invite."
            ) from None

    @contextmanager
    def _editing(self) -> Iterator[_Keys]:
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.private / "keys.lock"):
            stored = self._read() if self._path.exists() else None
            keys = stored.model_copy(deep=True) if stored else _Keys()
            yield keys
            if keys != stored:
                write_atomically(self._path, keys.model_dump_json(indent=2), secret=True)


def digest(secret: str) -> str:
    """Secrets are looked up by digest, so that a comparison's timing says nothing of them."""
    return hashlib.sha256(secret.encode()).hexdigest()


def check_name(name: str) -> None:
    """Names become file names, and stand in logs and commands."""
    is_plain = all(
        unicodedata.category(char)[0] in "LMN" or char in _NAME_PUNCTUATION for char in name
    )
    if not (is_plain and 0 < len(name) <= _LONGEST_NAME and (name[0].isalnum() or name[0] == "_")):
        raise InputError(
            f"{name[:80]!r} cannot be a name. Use up to {_LONGEST_NAME} letters, digits, spaces "
            "and . , - ' & ( ), and begin with a letter or digit."
        )
