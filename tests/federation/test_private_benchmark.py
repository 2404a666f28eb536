"""Benchmark runs under a budget."""

import pytest
from torch import nn

from fedmix_common.experiment import load_experiment
from support.federation import model_hash

DIGITS = {"partition.clients": 5, "rounds": 20, "evaluate_every": 20, "privacy.epsilon": 8.0}


def own_model(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, classes))


@pytest.mark.parametrize("method", ["fedavg", "fedmix"])
def test_it_learns_and_repeats_on_any_number_of_workers(lab, method):
    experiment = load_experiment("demo", DIGITS | {"method.name": method})
    one, two = (lab.train(experiment, f"on-{workers}", workers) for workers in (1, 2))
    assert one.delivered_metrics().accuracy > 0.6
    assert model_hash(one.path) == model_hash(two.path)


def test_a_users_model_learns_unless_the_budget_is_tiny(lab):
    def accuracy(epsilon):
        settings = {"model.name": "custom", "train.lr": 0.3, "privacy.epsilon": epsilon}
        experiment = load_experiment("demo", DIGITS | settings)
        return lab.train(experiment, f"at-{epsilon}", model=own_model).delivered_metrics().accuracy

    assert accuracy(8.0) > 0.7 and accuracy(0.1) < 0.3
