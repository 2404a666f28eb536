"""Opens the port and writes the invites that lead to it."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import cast

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from fedmix_common import limits
from fedmix_common.errors import ConflictError
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.address import DEFAULT_PORT, Address
from fedmix_common.wire.channel import SERVER_OPTIONS
from fedmix_server.service.auth import RequireToken
from fedmix_server.service.servicer import Servicer
from fedmix_server.trust.certificates import Identity
from fedmix_server.trust.secrets import Secrets

log = logging.getLogger("fedmix")


def choose_addresses(listen: str | None, advertise: str | None) -> tuple[Address, Address | None]:
    """Listen on loopback, unless the address to advertise says that other machines will dial."""
    bound = Address.parse(listen) if listen else None
    advertised = (
        Address.parse(advertise, bound.port if bound else DEFAULT_PORT) if advertise else None
    )
    if advertised:
        advertised._replace(port=advertised.port or DEFAULT_PORT).check_dialable()
    if bound:
        return bound, advertised
    if advertised and not advertised.is_loopback:
        return Address("0.0.0.0", advertised.port), advertised
    return advertised or Address("127.0.0.1", DEFAULT_PORT), advertised


@asynccontextmanager
async def listening(
    servicer: Servicer,
    secrets: Secrets,
    identity: Identity,
    listen: Address,
    advertise: Address | None,
) -> AsyncIterator[Address]:
    """Serve until the block ends. Yields the address that the invites name."""
    _allow_many_sockets()
    server = grpc.aio.server(interceptors=[RequireToken(secrets)], options=SERVER_OPTIONS)
    work = cast(fedmix_pb2_grpc.CoordinatorServicer, servicer)
    fedmix_pb2_grpc.add_CoordinatorServicer_to_server(work, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    # An advertised name may be a tunnel or a proxy that leads off this machine.
    tls = not listen.is_loopback or bool(advertise and not advertise.is_loopback)
    port = _bind(server, listen, identity if tls else None)
    if listen.is_wildcard:  # gRPC takes 0.0.0.0 to mean both, and a firewall may cover only one
        log.info(
            "Port %d is open on every interface, over IPv4 and IPv6. To narrow that, give "
            "--listen one of this machine's addresses.",
            port,
        )
    local = Address("127.0.0.1" if listen.is_wildcard else listen.host, port)
    advertised = advertise or Address(
        socket.gethostname() if listen.is_wildcard else listen.host, 0
    )
    advertised = advertised._replace(port=advertised.port or port)
    secrets.publish(identity, advertised=advertised, local=local, tls=tls)
    await server.start()
    try:
        yield advertised
    finally:
        await server.stop(grace=None)


def _bind(server: grpc.aio.Server, address: Address, identity: Identity | None) -> int:
    # gRPC would settle for either of localhost's two addresses, and so miss a taken port.
    target = str(address._replace(host="127.0.0.1") if address.host == "localhost" else address)
    try:
        if identity is None:
            return server.add_insecure_port(target)
        pair = (identity.key.encode(), identity.certificate.encode())
        return server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise ConflictError(
            f"Cannot listen on {address}: the port is taken, or the address is not this machine's. "
            "Choose another with --listen."
        ) from None


def _allow_many_sockets() -> None:
    import resource  # here, so that Windows gets as far as being pointed to WSL

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.WORKERS + 256
    if soft < wanted:
        with suppress(ValueError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
