"""What the coordinator and each site write down."""

import hashlib
import json
import stat
from datetime import UTC, datetime, timedelta

import pytest

from fedmix_common.audit import AuditLog
from fedmix_common.errors import RefusedError, StorageError
from fedmix_common.wire.invite import Invite
from fedmix_server.trust.secrets import Secrets
from support.sites import sites_experiment, write_site


def lines(audit, *events):
    every = map(json.loads, audit.path.read_text(encoding="utf-8").splitlines())
    return [line for line in every if line["event"] in events]


def test_a_line_has_the_time_size_and_hash(tmp_path):
    audit = AuditLog(tmp_path / "state" / "audit.jsonl").about(site="Tromsø\n\udc80")
    audit.sent("update", b"ab", memoryview(b"cdef").cast("H"), roster={"a": 3}, round=None)
    (line,) = lines(audit, "sent")
    assert datetime.now(UTC) - datetime.fromisoformat(line.pop("time")) < timedelta(minutes=5)
    assert line == {
        "event": "sent",
        "site": "Tromsø\n\udc80",
        "what": "update",
        "bytes": 6,
        "sha256": hashlib.sha256(b"abcdef").hexdigest(),
        "roster": {"a": 3},
    }
    assert stat.S_IMODE(audit.path.stat().st_mode) == 0o600


def test_a_log_that_cannot_be_written_stops_a_site_and_warns_a_coordinator(tmp_path, caplog):
    with pytest.raises(StorageError, match="Cannot write the audit log"):
        AuditLog(tmp_path).sent("update", b"")
    AuditLog(tmp_path, is_required=False).record("joined")
    assert "Cannot write the audit log" in caplog.text


def test_an_invite_is_logged_when_issued_revoked_and_tried(lab):
    server = lab.serve(sites_experiment())
    common, named = server.invite, Invite.read(server.secrets.issue("north"))
    server.secrets.revoke("north")
    data = write_site(lab.root / "a.npz", [0])
    for invite in (named, common, named.model_copy(update={"token": "made-up"})):
        invite.write(lab.root / "copy.json")
        with pytest.raises(RefusedError):
            server.worker(invite=lab.root / "copy.json", data=data).result()
    logged = lines(server.secrets.audit, "invite issued", "invite revoked", "invite tried")
    assert [f"{line['event']} {line['invite']}" for line in logged] == [
        "invite issued (common)",
        "invite revoked (common)",
        "invite issued north",
        "invite revoked north",
        "invite tried north",
        "invite tried (common)",
        "invite tried (unknown)",
    ]
    assert "127.0.0.1" in logged[-1]["address"]
    text = server.secrets.audit.path.read_text()
    assert not any(token in text for token in (common.token, named.token, "made-up"))


def test_endless_tries_do_not_fill_the_disk(tmp_path):
    secrets = Secrets(tmp_path)
    for n in range(1000):
        secrets.note_try(str(n), f"ipv4:192.0.2.{n // 10}:{n}")
    addresses = [line["address"] for line in lines(secrets.audit, "invite tried")]
    assert len(addresses) == len(set(addresses)) == 60
