"""Asks a coordinator whether it is serving. Imports no torch, so that probes stay cheap."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedmix_common.errors import UnreachableError
from fedmix_common.wire.address import Address
from fedmix_common.wire.channel import open_channel, reason_to_retry
from fedmix_common.wire.invite import Invite


async def check_health(invite: Invite, server: str | None = None, timeout: float = 10) -> None:
    address = Address.parse(server or invite.address)
    async with open_channel(invite, address) as channel:
        request = health_pb2.HealthCheckRequest()
        try:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            await stub.Check(request, metadata=invite.metadata, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            raise UnreachableError(
                f"No healthy coordinator at {address}: {reason_to_retry(error, address)}"
            ) from None
