"""Times rounds with no training in Flower's Ray simulation. Prints one JSON line.

Ray looks up cloud metadata addresses as it starts, so this moves itself into a network namespace
that has only loopback, which needs root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from rounds import ENV, timed_strategy


def simulate(options):
    import flwr

    ends = []

    class Echo(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return parameters, 100, {}

    flwr.simulation.start_simulation(
        client_fn=lambda context: Echo().to_client(),
        num_clients=options.clients,
        config=flwr.server.ServerConfig(num_rounds=options.rounds),
        strategy=timed_strategy(options, ends),
        client_resources={"num_cpus": 1},
        ray_init_args={
            "num_cpus": options.workers,
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
        },
    )
    print(json.dumps({"seconds_per_round": statistics.median(b - a for a, b in pairwise(ends))}))


def isolate():
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = os.environ | ENV | dict.fromkeys(("HOME", "FLWR_HOME", "RAY_TMPDIR"), home)
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        words = ["unshare", "-n", *shell, sys.executable, *sys.argv, "--isolated"]
        subprocess.run(words, env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=15)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--megabytes", type=float, default=14)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    simulate(options) if options.isolated else isolate()
