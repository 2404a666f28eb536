"""Scales, quantiles and scores that are made from noisy sums."""

import asyncio

import numpy as np
import pytest
import torch

from fedmix_common.data.histograms import histogram_of
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.tasks.classification import Classification
from fedmix_common.tasks.noisy_scores import NoisyScores, scored_rounds
from fedmix_common.tasks.regression import Regression
from fedmix_server.population.noisy_statistics import noisy_schema
from support.own_data import sites_experiment

COLUMNS = {
    "ages": lambda rng, n: rng.normal(50, 10, n),
    "years": lambda rng, n: rng.integers(2000, 2021, n),
    "longitudes": lambda rng, n: rng.normal(-120, 2, n),
    "prices": lambda rng, n: rng.lognormal(12, 0.5, n),
    "traces": lambda rng, n: rng.normal(0, 1e-4, n),
    "flags": lambda rng, n: rng.random(n) < 0.3,
    "mostly zero": lambda rng, n: (rng.random(n) < 0.4) * rng.normal(300, 30, n),
}
TASKS = [Classification(2), Classification(5), Regression()]


def estimated(x, noise, rng, **layout):
    async def add_up(request):
        pairs = zip(x.T, request.edges, strict=True)
        return rng.normal([histogram_of(own[:, None], row) for own, row in pairs], noise), noise

    schema = DataSchema(kind="array", input_shape=x.shape[1:], classes=("a", "b"), **layout)
    return asyncio.run(noisy_schema(schema, len(x), sites_experiment(), add_up))


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("seed", range(3))
def test_scales_are_found_without_bounds(name, seed):
    rng = np.random.default_rng(seed)
    x = COLUMNS[name](rng, 5000).astype(float)[:, None]
    mean, std, median = x.mean(), x.std(), np.median(x)
    x[0] = 1e25  # a slip
    schema = estimated(x, 50, rng)
    assert schema.mean[0] == pytest.approx(mean, abs=0.4 * std)
    assert schema.std[0] == pytest.approx(std, rel=0.5)
    assert schema.quantiles[0][24] == pytest.approx(median, abs=0.25 * std)


def test_an_input_that_noise_hides_is_scaled_to_nothing(caplog):
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(5, 1, 3000), np.full(3000, np.nan)], 1)
    schema = estimated(x, 50, rng)
    assert float(schema.standardise(torch.tensor([[5.0, 1e6]]))[0, 1]) == pytest.approx(0)
    assert "does without 'input 1'" in caplog.text
    with pytest.raises(InputError, match=r"hides the values of all inputs.*data\.bounds"):
        estimated(x[:20], 50, rng)
    assert 0 < estimated(x[:20], 50, rng, bounds=(0, 10)).mean[0] < 10


def outputs_and_labels(task, count, generator):
    if isinstance(task, Regression):
        y = torch.randn(count, generator=generator)
        return (y + 0.5 * torch.randn(count, generator=generator))[:, None], y
    outputs = 2 * torch.randn(count, task.outputs, generator=generator)
    return outputs, torch.multinomial(outputs.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("value", [0.0, 2.0, -1e38, torch.inf, torch.nan])
def test_no_record_moves_a_score_past_its_reach(task, value):
    form, outputs = NoisyScores(task, "fine"), torch.zeros(1, task.outputs)
    outputs[0, 0] = value
    for y in ([-1e30], [0.0], [torch.inf]) if isinstance(task, Regression) else ([0], [1]):
        assert 0 < np.linalg.norm(form.sums(outputs, torch.tensor(y))) <= form.reach + 1e-12


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("grid", ["coarse", "fine"])
def test_a_noisy_score_is_near_the_exact_one(task, grid):
    outputs, y = outputs_and_labels(task, 5000, torch.Generator().manual_seed(0))
    form, exact = NoisyScores(task, grid), task.score(outputs, y).figures()
    noisy = form.score(np.random.default_rng(0).normal(form.sums(outputs, y), 5), 5).figures()
    shared = {"accuracy", "r2", "rmse"} & exact.keys() | {"auc"} & noisy.keys()
    assert {name: noisy[name] for name in shared} == pytest.approx(
        {name: exact[name] for name in shared}, abs=0.025
    )


@pytest.mark.parametrize("task", TASKS)
def test_noise_alone_gives_a_possible_score_or_none(task):
    form, rng = NoisyScores(task, "fine"), np.random.default_rng(0)
    scores = [form.score(rng.normal(0, 30, form.shape), 10) for _ in range(50)]
    assert all(score.is_possible() and score.figures() for score in scores if score)
    assert any(scores)


@pytest.mark.parametrize(
    ("rounds", "every", "scored"), [(100, 1, [33, 66, 100]), (100, 50, [50, 100]), (1, 1, [1])]
)
def test_few_rounds_are_scored(rounds, every, scored):
    assert scored_rounds(sites_experiment({"rounds": rounds, "evaluate_every": every})) == scored
