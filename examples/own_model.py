"""Train your own model on the built-in digits, and load it again.

python examples/own_model.py
fedmix run --set model.name=examples/own_model.py:make    # the same, on every core or GPU
"""

import argparse

import torch
from torch import nn

import fedmix


def make(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The module gets standardised inputs, and returns logits."""
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(8 * height * width, num_classes),
    )


def show(metrics) -> None:
    print(f"Round {metrics.round}: accuracy {metrics.accuracy:.1%}")


if __name__ == "__main__":  # workers import this file for `make`
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    experiment = fedmix.load_experiment("demo", {"rounds": parser.parse_args().rounds})
    result = fedmix.run(experiment, model=make, out="runs/own-model", on_round=show)

    model = fedmix.load_model(result.folder, model=make)
    stroke = torch.zeros(1, 1, 8, 8)
    stroke[..., 3:5] = 16  # in the data's own units: the loaded model scales its inputs itself
    print("A vertical stroke is read as", model.class_names[model(stroke).argmax()])
