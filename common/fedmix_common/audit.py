"""The audit log: one JSON object a line, only ever appended. Never give it a token or a key."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from fedmix_common.errors import StorageError
from fedmix_common.storage import state_dir

log = logging.getLogger("fedmix")

AUDIT_FILE = "audit.jsonl"
Event = Literal[
    "invite issued",
    "invite revoked",
    "invite tried",  # a call with a token that is not valid
    "joined",
    "left",
    "refused",
    "consent",
    "sent",
    "sum opened",
    "charged",  # to a site's privacy budget
    "spent",
]


@dataclass(frozen=True)
class AuditLog:
    path: Path | None  # None keeps no log
    is_required: bool = True  # whether a line that cannot be written stops what it is about
    context: Mapping[str, object] = field(default_factory=dict)

    def about(self, **context: object) -> "AuditLog":
        """The same log, with these fields on each line."""
        return replace(self, context={**self.context, **context})

    def record(self, event: Event, **details: object) -> None:
        """Details are JSON values, and None is left out."""
        if self.path is None:
            return
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "event": event, **self.context, **details}
        known = {name: value for name, value in fields.items() if value is not None}
        try:
            _append(self.path, json.dumps(known, ensure_ascii=False))
        except OSError as error:
            problem = f"Cannot write the audit log {self.path}: {error.strerror}."
            if self.is_required:
                raise StorageError(problem) from error
            log.warning(problem)

    def sent(self, what: str, *content: bytes | memoryview, **details: object) -> None:
        """Call it before `content` leaves, so that nothing leaves unrecorded."""
        if self.path is None:
            return
        digest = hashlib.sha256()
        for part in content:
            digest.update(part)
        size = sum(memoryview(part).nbytes for part in content)
        self.record("sent", what=what, bytes=size, sha256=digest.hexdigest(), **details)


def site_audit() -> AuditLog:
    return AuditLog(state_dir() / AUDIT_FILE)


def _append(path: Path, line: str) -> None:
    """In one write, so that the lines of several processes do not mingle."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"{line}\n".encode(errors="backslashreplace"))
