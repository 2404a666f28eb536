"""Runs the coordinator, and mirrors the top level of its secrets folder into a Secret.

Workers mount that Secret, so they need no shared volume and never come near a private key.
"""

import argparse
import base64
import json
import os
import signal
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

SHARED = ("invite.json", "finished")


def read_shared(folder: Path) -> dict[str, str | None]:
    """None removes a key, as when a named invite has ended the common one."""
    shared: dict[str, str | None] = dict.fromkeys(SHARED)
    for name in SHARED:
        with suppress(FileNotFoundError):
            shared[name] = base64.b64encode((folder / name).read_bytes()).decode()
    return shared


def patch_secret(account: Path, name: str, data: dict[str, str | None]) -> None:
    path = f"/api/v1/namespaces/{(account / 'namespace').read_text()}/secrets/{name}"
    headers = {
        "Authorization": f"Bearer {(account / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json",
    }
    api = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        context=ssl.create_default_context(cafile=account / "ca.crt"),
        timeout=10,
    )
    with closing(api):
        api.request("PATCH", path, json.dumps({"data": data}), headers)
        if (response := api.getresponse()).status != 200:
            raise HTTPException(f"{response.status} {response.reason}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--secret", required=True)
    parser.add_argument("--account", type=Path, required=True)
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()

    coordinator = subprocess.Popen(given.command)
    signal.signal(signal.SIGTERM, lambda *_: coordinator.terminate())
    published = None
    while coordinator.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            coordinator.wait(1)
        if (shared := read_shared(given.folder)) != published:
            try:
                patch_secret(given.account, given.secret, shared)
                published = shared
            except (OSError, HTTPException) as error:
                print(f"warning: Cannot update the Secret {given.secret}: {error}", file=sys.stderr)
    return coordinator.returncode


if __name__ == "__main__":
    sys.exit(main())
