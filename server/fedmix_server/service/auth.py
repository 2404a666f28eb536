"""Every call carries a token, whichever service it is for."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from fedmix_server.trust.secrets import Secrets, digest

log = logging.getLogger("fedmix")


def token_digest(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    header = next((value for key, value in metadata or () if key == "authorization"), "")
    return digest(str(header).removeprefix("Bearer "))


class RequireToken(grpc.aio.ServerInterceptor):
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if token_digest(handler_call_details.invocation_metadata) not in self._secrets.grants():
            return grpc.stream_stream_rpc_method_handler(self._deny)
        handler = await continuation(handler_call_details)
        if handler is None and handler_call_details.method.startswith("/fedmix."):
            log.warning("A worker with another version of fedmix is turned away. Install this one.")
        return handler

    async def _deny(self, _requests: Any, context: Any) -> None:
        self._secrets.note_try(token_digest(context.invocation_metadata()), context.peer())
        reason = "The token is missing, wrong or revoked."
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
