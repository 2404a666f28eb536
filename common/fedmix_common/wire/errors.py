"""Errors that cross the wire. A peer's words are not trusted to be short or printable."""

from fedmix_common import limits
from fedmix_common.errors import FedmixError, error_for
from fedmix_common.wire import fedmix_pb2 as pb


def printable(text: str, most: int = limits.ERROR_CHARACTERS) -> str:
    """Drop control characters, with which a peer could forge log lines or drive a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:most])


def remote_error(message: pb.Failure | pb.Finish) -> FedmixError:
    return error_for(message.exit_code, printable(message.message))
