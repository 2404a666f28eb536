"""How a worker introduces itself."""

import hashlib
import hmac
import secrets
import socket
from pathlib import Path

from fedmix_client.plan import WorkerPlan
from fedmix_client.site.secret import site_secret
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire.invite import Invite

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def make_hello(plan: WorkerPlan, invite: Invite) -> pb.Hello:
    """Keys are salted with the invite's CA, so that they mean nothing to another coordinator."""
    # Containers have their own host names, but share their machine's boot id, cores and GPUs.
    machine = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
    host = hashlib.sha256((invite.ca + machine).encode()).hexdigest()
    hello = pb.Hello(instance=secrets.token_hex(16), name=plan.name or "", host=host)
    if plan.data is not None:
        hello.name = plan.name or f"site-{_keyed(invite, _data_label(plan))[:6]}"
        hello.site_key = _keyed(invite, f"name/{hello.name}")
    return hello


def _data_label(plan: WorkerPlan) -> str:
    """Tells apart sites that share a machine. A Dataset has no path that would last."""
    return f"path/{plan.data.resolve()}" if isinstance(plan.data, Path) else secrets.token_hex()


def _keyed(invite: Invite, label: str) -> str:
    message = f"identity/{label}/{invite.ca}".encode(errors="surrogateescape")
    return hmac.new(site_secret(), message, "sha256").hexdigest()
