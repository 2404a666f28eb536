"""A Ray cluster of two nodes with one CPU each. Run it as a script under `unshare -n -m`.

Ray looks up cloud metadata and its own public address, so it gets nothing but loopback. The folder
in the first argument is hidden from the nodes. Each line of input replaces the second node, which
claims as many GPUs as the second argument says.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

CLIENT_PORT = 10001


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", sys.argv[1]], check=True)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(
            node_ip_address="127.0.0.2", include_dashboard=False, ray_client_server_port=CLIENT_PORT
        )
        while True:
            second = cluster.add_node(node_ip_address="127.0.0.3", num_gpus=int(sys.argv[2]))
            news = {"address": cluster.address, "auth": os.environ.get("RAY_AUTH_MODE", "")}
            print("READY", json.dumps(news), flush=True)
            if not sys.stdin.readline():
                break
            cluster.remove_node(second, allow_graceful=False)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
