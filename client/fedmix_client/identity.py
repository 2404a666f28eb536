"""How a worker introduces itself."""

import hashlib
import hmac
import secrets
import socket
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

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
    name = unicodedata.normalize("NFC", plan.name or "")  # an accent can be typed in two ways
    hello = pb.Hello(instance=secrets.token_hex(16), name=name, host=host)
    if plan.data is not None:
        hello.name = name or f"site-{_keyed(invite, _data_label(plan))[:6]}"
        hello.site_key = _keyed(invite, f"name/{hello.name}")
    return hello


def _data_label(plan: WorkerPlan) -> str:
    """Tells apart sites that share a machine, and is the same when one of them restarts."""
    if isinstance(plan.data, Path):
        return f"path/{plan.data.resolve()}"
    dataset: Any = plan.data
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__") or not len(dataset):
        return secrets.token_hex()  # looking at a stream would use it up
    items = (dataset[index] for index in (0, len(dataset) // 2, len(dataset) - 1))
    inputs = (item[0] if isinstance(item, tuple | list) else item for item in items)
    texts = (repr(x.tolist() if hasattr(x, "tolist") else np.asarray(x).tolist()) for x in inputs)
    return f"dataset/{len(dataset)}/{''.join(texts)}"


def _keyed(invite: Invite, label: str) -> str:
    message = f"identity/{label}/{invite.ca}".encode(errors="surrogateescape")
    return hmac.new(site_secret(), message, "sha256").hexdigest()
