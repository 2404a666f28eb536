"""The one place where gRPC connections are configured, and their failures read."""

import os

import grpc

from fedmix_common import limits
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.wire.address import Address
from fedmix_common.wire.errors import printable
from fedmix_common.wire.invite import Invite

# gRPC's own resolver misses names that the system knows, such as a VPN's. It reads this once.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

# gRPC pings a peer from which no byte has come for a while, and gives up if the answer is late. On
# a slow link a ping waits behind a whole model, so each side sends pulses, and a live peer is not
# pinged. One that is too busy to pulse still answers pings, which need no Python.
PULSE_SECONDS = 3.0
_SILENCE_MS = 7000
_ANSWER_MS = 6000

_BOTH_SIDES = (
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _SILENCE_MS),
    ("grpc.http2.ping_timeout_ms", _ANSWER_MS),
    # Also the socket's TCP_USER_TIMEOUT, which ends a link that is too full to take a ping.
    ("grpc.keepalive_timeout_ms", 12_000),
    ("grpc.http2.bdp_probe", 0),  # it measures the link with pings, in the middle of transfers
    ("grpc.http2.max_frame_size", 2**20),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
SERVER_OPTIONS = (
    *_BOTH_SIDES,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # A small window, or gRPC would buffer every worker's whole upload before we ask for it.
    ("grpc.http2.lookahead_bytes", 2**20),
    ("grpc.so_reuseport", 0),  # or a second coordinator would silently share the port
    ("grpc.max_allowed_incoming_connections", 2 * limits.WORKERS),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_connection_idle_ms", 30_000),
    ("grpc.server_handshake_timeout_ms", 20_000),
)
_CLIENT_OPTIONS = (
    *_BOTH_SIDES,
    ("grpc.http2.lookahead_bytes", 2**24),  # fills a gigabit link with a round trip of 130 ms
    ("grpc.enable_http_proxy", 0),  # proxy variables would capture even localhost
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel dials at once, with no back-off
)

_CHECK_INVITE = "Check the address, or ask for a new invite."
# By the TLS library's words. The first that matches counts.
_TLS_FAULTS = {
    "certificate has expired": (
        "shows a certificate that has expired, or this machine's clock is ahead",
        "Check the date here, or ask the coordinator's owner to renew it.",
    ),
    "certificate is not yet valid": (
        "shows a certificate that is not yet valid, or this machine's clock is behind",
        "Check the date here and at the coordinator.",
    ),
    "WRONG_VERSION_NUMBER": ("does not speak TLS", _CHECK_INVITE),
    "Hostname Verification": (
        "shows a certificate for another name than this invite's",
        _CHECK_INVITE,
    ),
    "SSL_ERROR_SSL": ("did not show a certificate from this invite's CA", _CHECK_INVITE),
}


def open_channel(invite: Invite, address: Address) -> grpc.aio.Channel:
    address.check_dialable()
    target = f"dns:///{address}"
    if invite.tls:
        name = ("grpc.ssl_target_name_override", invite.certificate_name)
        credentials = grpc.ssl_channel_credentials(invite.ca.encode())
        return grpc.aio.secure_channel(target, credentials, (*_CLIENT_OPTIONS, name))
    if not address.is_loopback:
        raise RefusedError(
            f"This invite is from a coordinator that listens only on its own machine, so it cannot "
            f"be used with {address}. Start the coordinator with --advertise HOST:PORT and copy "
            "the new invite."
        )
    return grpc.aio.insecure_channel(target, _CLIENT_OPTIONS)


def reason_to_retry(error: grpc.aio.AioRpcError, address: Address) -> str:
    """Raises if trying again cannot help."""
    details = printable(error.details() or "")
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        raise RefusedError(
            f"The coordinator at {address} does not accept this invite: it is wrong or has been "
            "revoked. Ask for a new one."
        ) from None
    for words, (fault, remedy) in _TLS_FAULTS.items():
        if words in details:
            raise RefusedError(
                f"The server at {address} {fault}, so nothing was sent. {remedy}"
            ) from None
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        raise InputError(
            f"The server at {address} does not speak this version of fedmix. Install the same "
            "version on the coordinator and on every worker."
        ) from None
    if error.code() == grpc.StatusCode.INTERNAL:  # all that gRPC says of a write that failed
        return "the connection broke"
    return details.rpartition(": ")[2] or error.code().name
