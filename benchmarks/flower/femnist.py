"""The `femnist` preset with the textbook loss, under Flower's start_server.

Reads the clients that compare.py exported, so both sides train the same writers in each round.
It neither evaluates nor checkpoints. Prints one JSON line.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rounds import ENV, free_port, wait_for_port

sys.path.append(str(Path(__file__).parents[1]))
COHORT, EPOCHS, BATCH, LAM = 10, 10, 10, 0.2


def lenet5():
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 62)),
    )


def weights_of(model):
    return [value.numpy() for value in model.state_dict().values()]


def server(options):
    import flwr

    cohorts = np.load(options.data)["cohorts"]

    class SameCohorts(flwr.server.strategy.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            nodes = client_manager.sample(COHORT, COHORT)
            lr = 0.01 * 0.999 ** (server_round - 1)
            return [
                (node, flwr.common.FitIns(parameters, {"client": int(client), "lr": lr}))
                for node, client in zip(nodes, cohorts[server_round - 1], strict=True)
            ]

    initial = flwr.common.ndarrays_to_parameters(weights_of(lenet5()))
    flwr.server.start_server(
        server_address=f"127.0.0.1:{options.port}",
        strategy=SameCohorts(
            fraction_evaluate=0.0, accept_failures=False, initial_parameters=initial
        ),
        config=flwr.server.ServerConfig(num_rounds=len(cohorts)),
    )


def client(options):
    import flwr
    import torch

    from textbook import textbook_loss

    torch.set_flush_denormal(True)  # this loss collapses here, which must not slow the baseline
    data = {name: torch.from_numpy(array) for name, array in np.load(options.data).items()}
    model = lenet5()

    class Trains(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            names = model.state_dict()
            model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))
            x, y = data[f"x{config['client']}"], data[f"y{config['client']}"]
            optimiser = torch.optim.SGD(model.parameters(), lr=config["lr"])
            for _ in range(EPOCHS):
                for batch in torch.randperm(len(y)).split(BATCH):
                    drawn = torch.randint(len(data["mean_x"]), (1,))
                    means = data["mean_x"][drawn], data["mean_y"][drawn]
                    optimiser.zero_grad()
                    textbook_loss(model, x[batch], y[batch], *means, LAM).backward()
                    optimiser.step()
            return weights_of(model), len(y), {}

    wait_for_port(options.port)
    address = f"127.0.0.1:{options.port}"
    flwr.client.start_client(server_address=address, client=Trains().to_client(), insecure=True)


def launch(options):
    command = [sys.executable, __file__, options.data, "--port", str(free_port()), "--role"]
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w+") as log:
        environment, started = os.environ | ENV | {"FLWR_HOME": home}, time.perf_counter()
        processes = [
            subprocess.Popen([*command, role], env=environment, stdout=log, stderr=log)
            for role in ["server"] + ["client"] * COHORT
        ]
        try:
            code, seconds = processes[0].wait(), time.perf_counter() - started
        finally:
            for process in processes:
                process.kill()
                process.wait()
        log.seek(0)
        text = log.read()
        if code or text.count(f"received {COHORT} results") != len(
            np.load(options.data)["cohorts"]
        ):
            sys.exit(text[-4000:])
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--role", choices=["server", "client"], help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    {"server": server, "client": client, None: launch}[options.role](options)
