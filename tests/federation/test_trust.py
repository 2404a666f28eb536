"""Who may talk to a coordinator."""

import datetime
import socket
import stat
from dataclasses import replace
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedmix_common.errors import InputError, RefusedError
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.address import Address
from fedmix_common.wire.invite import Invite
from fedmix_server.service.listener import choose_addresses
from fedmix_server.trust.certificates import make_identity, read_identity
from fedmix_server.trust.location import secrets_folder
from support.federation import eventually, small
from support.puppet import PuppetWorker, channel_to
from support.sites import sites_experiment, write_site

TLS = {"advertise": Address("coordinator.invalid", 0)}  # never dialled


def local(server):
    return Invite.read(server.secrets.probe_invite).address


def altered(lab, server, **changes):
    path = lab.root / "altered.json"
    server.invite.model_copy(update={"address": local(server), **changes}).write(path)
    return path


def identity_made(days_from_now):
    then = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days_from_now)
    with mock.patch("fedmix_server.trust.certificates.datetime", wraps=datetime) as clock:
        clock.datetime.now = lambda _zone: then
        return make_identity()


def write_identity(folder, identity):
    for name in ("ca", "certificate", "key"):
        (folder / f"{name}.pem").write_text(getattr(identity, name))


def test_a_run_over_tls_needs_no_set_up(lab, caplog):
    server = lab.serve(small(), **TLS)
    assert server.invite.tls and stat.S_IMODE(server.secrets.common_invite.stat().st_mode) == 0o600
    server.worker(server=local(server)).result()
    assert server.finished().info().state == "finished" and server.invite.token not in caplog.text
    visible = [path for path in server.secrets.folder.iterdir() if path.is_file()]
    assert not any("PRIVATE KEY" in path.read_text() for path in visible)


def test_any_address_but_loopback_gets_tls(lab):
    assert choose_addresses(None, None) == (Address("127.0.0.1", 8470), None)
    assert choose_addresses(None, "lab:9000")[0] == Address("0.0.0.0", 9000)
    with pytest.raises(InputError, match="nobody can dial"):
        choose_addresses(None, "0.0.0.0:9000")
    with pytest.raises(RefusedError, match="listens only on its own machine"):
        lab.serve(small()).worker(server="coordinator.invalid:1").result()


def test_no_call_works_without_a_token(lab):
    with channel_to(lab.serve(small()).invite) as channel:
        for call in (
            lambda: next(fedmix_pb2_grpc.CoordinatorStub(channel).Work(iter(()))),
            lambda: health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()),
        ):
            with pytest.raises(grpc.RpcError) as raised:
                call()
            assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token": "wrong"}, "does not accept this invite"),
        ({"ca": make_identity().ca}, "CA"),
        ({"certificate_name": "other.invalid"}, "for another name"),
    ],
)
def test_a_wrong_token_or_another_ca_is_refused(lab, changes, message):
    server = lab.serve(small(), **TLS)
    with pytest.raises(RefusedError, match=message):
        server.worker(invite=altered(lab, server, **changes), patience=5).result()


@pytest.mark.parametrize(("days", "message"), [(-4000, "has expired"), (30, "not yet valid")])
def test_a_worker_tells_a_certificates_dates_from_a_foreign_ca(lab, days, message):
    server = lab.serve(small(), identity=identity_made(days), **TLS)
    with pytest.raises(RefusedError, match=f"{message}, or this machine's clock"):
        server.worker(server=local(server), patience=5).result()


def test_a_worker_says_when_the_server_speaks_no_tls(lab):
    server = lab.serve(small())
    with pytest.raises(RefusedError, match="does not speak TLS"):
        server.worker(invite=altered(lab, server, tls=True), patience=5).result()


@pytest.mark.parametrize("part", ["certificate", "ca"])
@pytest.mark.parametrize(("days", "message"), [(-4000, "expired on"), (30, "is not valid until")])
def test_own_certificates_must_be_valid_today(tmp_path, part, days, message):
    untimely = identity_made(days)
    own = replace(make_identity(), ca=untimely.ca) if part == "ca" else untimely
    write_identity(tmp_path, own)
    with pytest.raises(InputError, match=f"{part}.pem {message}"):
        read_identity(tmp_path)


def test_a_wildcard_is_said_to_open_ipv6_too_as_it_does(lab, caplog):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    port = Address.parse(local(lab.serve(small(), listen=Address("0.0.0.0", 0)))).port
    socket.create_connection(("::1", port)).close()
    assert f"Port {port} is open on every interface, over IPv4 and IPv6" in caplog.text


def test_plaintext_is_refused(lab):
    server = lab.serve(small(), **TLS)
    with pytest.raises(grpc.RpcError) as raised:
        PuppetWorker(Invite.read(altered(lab, server, tls=False))).next("welcome")
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_probes_token_cannot_work(lab):
    probe = Invite.read(lab.serve(small()).secrets.probe_invite)
    assert "health checks only" in PuppetWorker(probe).next("finish").message


def test_a_named_invite_ends_the_common_one_and_fixes_the_name(lab):
    server = lab.serve(sites_experiment())
    common = server.invite
    (early := PuppetWorker(common, site_key="a")).next("welcome")
    named = Invite.read(server.secrets.issue("north"))
    assert "invite has ended" in early.next("finish").message
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        PuppetWorker(common, site_key="a").next("welcome")
    assert PuppetWorker(named, site_key="b", name="south").next("welcome").name == "north"


def test_revoking_dismisses_a_site_and_keeps_it_out(lab, caplog):
    server = lab.serve(sites_experiment())
    options = {"invite": lab.root / "copy.json", "data": write_site(lab.root / "a.npz", [0])}
    Invite.read(server.secrets.issue("north")).write(options["invite"])
    site = server.worker(**options)
    eventually(lambda: "Joined as north" in caplog.text)
    server.secrets.revoke("north")
    with pytest.raises(RefusedError, match="has ended"):
        site.result()
    with pytest.raises(RefusedError, match="revoked"):
        server.worker(**options).result()


def test_a_name_belongs_to_its_first_site_whose_newer_connection_wins(lab):
    invite = lab.serve(sites_experiment()).invite
    (older := PuppetWorker(invite, name="north", site_key="own")).next("welcome")
    impostor = PuppetWorker(invite, name="north", site_key="other")
    assert "belongs to another site" in impostor.next("finish").message
    (newer := PuppetWorker(invite, name="north", site_key="own")).next("welcome")
    assert "newer connection" in older.next("finish").message
    newer.close()


@pytest.mark.parametrize("name", ["../up", "a\nb", "<b>", "=1+1", "x" * 65])
def test_a_name_cannot_be_a_path_or_markup(lab, name):
    server = lab.serve(sites_experiment())
    finish = PuppetWorker(server.invite, name=name, site_key="k").next("finish")
    assert "cannot be a name" in finish.message
    with pytest.raises(InputError, match="cannot be a name"):
        server.secrets.issue(name)


def test_users_may_bring_their_own_certificates(lab):
    own = make_identity()
    write_identity(lab.root, own)
    server = lab.serve(small(), identity=read_identity(lab.root), **TLS)
    server.worker(server=local(server)).result()
    assert server.invite.ca == own.ca
    (lab.root / "key.pem").write_text(make_identity().key)
    with pytest.raises(InputError, match="does not belong"):
        read_identity(lab.root)


def test_secrets_stay_out_of_run_folders_and_error_messages(tmp_path):
    with pytest.raises(InputError, match="outside the run folder"):
        secrets_folder(tmp_path, tmp_path / "keys")
    (tmp_path / "invite.json").write_text('{"token": "hush-hush"}')
    with pytest.raises(InputError, match="not an invite") as raised:
        Invite.read(tmp_path / "invite.json")
    assert "hush" not in str(raised.value)
