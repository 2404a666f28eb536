"""What the coordinator and each site write down."""

import hashlib
import json
import stat
from datetime import UTC, datetime, timedelta

import pytest

from fedmix_client.site.policy import SitePolicy
from fedmix_common.audit import AuditLog, site_audit
from fedmix_common.errors import InputError, RefusedError, StorageError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.invite import Invite
from fedmix_server.trust.secrets import Secrets
from support.federation import eventually
from support.sites import join_all, sites_experiment, three_sites, write_site
from support.tap import Tap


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


class Wire:
    """Every message of one connection, both ways, with each payload's bytes put together."""

    def __init__(self, server):
        self.up, self.down = [], []
        self.tap = Tap(int(server.invite.address.rpartition(":")[2]), self._keep)

    def _keep(self, message):
        kept = self.up if isinstance(message, pb.WorkerMessage) else self.down
        if message.WhichOneof("body"):
            kept.append(message)
        elif message.chunk:
            kept[-1].chunk += message.chunk


def test_the_logs_list_just_what_crossed_the_wire(lab):
    data, server = three_sites(lab.root), lab.serve(sites_experiment({"rounds": 2}))
    wire = Wire(server)
    north = server.worker(name="north", data=data.pop("north"), server=wire.tap.address)
    join_all(server, data)
    server.finished()
    north.result()
    wire.tap.close()

    def listed(audit):
        sent = [line for line in lines(audit, "sent") if line["site"] == "north"]
        return sent, [(line["bytes"], line["sha256"]) for line in sent]

    def hashed(contents):
        return [(len(content), hashlib.sha256(content).hexdigest()) for content in contents]

    hello, *rest = wire.up
    sent, hashes = listed(site_audit())
    assert hashes == hashed(message.chunk or message.SerializeToString() for message in rest)
    down = [message.chunk or message.schema.encode() for message in wire.down]
    assert listed(server.secrets.audit)[1] == hashed(filter(None, down))

    def sums(logged):
        return [(line["what"], line["round"], line["attempt"], line["roster"]) for line in logged]

    opened = sums(lines(server.secrets.audit, "sum opened"))
    assert opened == sums(line for line in sent if line.get("masked"))
    assert {"statistics", "update", "scores"} <= {what for what, *_ in opened}
    assert all(roster.keys() == {"north", "east", "west"} for *_, roster in opened)
    for audit in (site_audit(), server.secrets.audit):
        events = [
            line["event"] for line in lines(audit, "joined", "left") if line["site"] == "north"
        ]
        assert events == ["joined", "left"]
        secrets = [server.invite.token, hello.hello.site_key]
        secrets += [message.result.seed.hex() for message in rest if message.result.seed]
        assert not any(secret in audit.path.read_text() for secret in secrets)


def test_refusals_and_consents_are_logged_on_both_sides(lab):
    server = lab.serve(sites_experiment({"partition.clients": 2}))
    data = write_site(lab.root / "a.npz", [0, 1])
    with pytest.raises(RefusedError):
        server.worker(name="north", data=data, policy=SitePolicy()).result()
    (ours,), (theirs,) = (lines(log, "refused") for log in (site_audit(), server.secrets.audit))
    assert ours["site"] == theirs["by"] == "north"
    assert "--min-sites 2" in ours["reason"] and ours["reason"] == theirs["reason"]

    server.worker(name="north", data=data, policy=SitePolicy(min_sites=2))
    eventually(lambda: 2 in [own["min_sites"] for own in lines(site_audit(), "consent")])
    with pytest.raises(InputError):
        server.worker(name="stray").result()
    assert lines(server.secrets.audit, "refused")[-1]["site"] == "stray"


def test_a_site_that_cannot_write_its_log_sends_nothing(lab):
    site_audit().path.mkdir(parents=True)
    server = lab.serve(sites_experiment())
    wire = Wire(server)
    data = write_site(lab.root / "a.npz", [0, 1])
    with pytest.raises(StorageError, match="audit log"):
        server.worker(data=data, server=wire.tap.address).result()
    wire.tap.close()
    assert [message.WhichOneof("body") for message in wire.up] == ["hello"]
