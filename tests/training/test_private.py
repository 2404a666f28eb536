"""DP-SGD: what one record can add, the noise that hides it, and what a budget refuses."""

import math
import subprocess
import sys

import pytest
import torch
from scipy import stats
from torch import nn

from fedmix_client.budget.shares import benchmark_noise
from fedmix_client.engines.private.randomness import KeyedRandom
from fedmix_common.accountant import Steps, epsilon_of, noise_for
from fedmix_common.data.records import Means, Subset
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from fedmix_common.experiment.auto import choices_for, for_head
from fedmix_common.models.table import TableModel
from fedmix_common.tasks import task_of
from support.tiny import random_subset, schema_of, subset_of, trainer_of

BUDGET = {"privacy.epsilon": 1.0, "train.steps": 1}
IMAGES, VECTORS = schema_of((2, 9, 8), 3, "image"), schema_of((6,), 3)
VALUES = VECTORS.model_copy(update={"classes": (), "target": (0.0, 1.0)})


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(2, 1, 3, padding=(1, 2)), nn.ReLU(inplace=True)),
        *(nn.Conv2d(1, 4, (3, 2), stride=(2, 1), bias=False), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32, 5, bias=False), nn.ReLU(), nn.Linear(5, 3)),
    )


def shared_and_frozen():
    first, twice = nn.Linear(6, 4), nn.Linear(4, 4)
    first.weight.requires_grad_(False)
    return nn.Sequential(first, nn.Tanh(), twice, nn.Tanh(), twice, nn.Linear(4, 3))


def table(schema):
    model = TableModel(schema, task_of(schema).outputs)
    nn.init.normal_(model.network[-1].weight)
    return model


class AcrossTheBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x / 10 if x.max() > 1.5 else x)


def grouped():
    return nn.Sequential(nn.Conv2d(2, 2, 3, groups=2), nn.Flatten(), nn.Linear(84, 3))


def normalised():
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(84, 3))


MODELS = {
    "convolutions": (IMAGES, convolutions, "one pass"),
    "shared and frozen": (VECTORS, shared_and_frozen, "one pass"),
    "table": (VECTORS, lambda: table(VECTORS), "one pass"),
    "regression": (VALUES, lambda: table(VALUES), "one pass"),
    "grouped": (IMAGES, grouped, "vmap"),
    "normalised": (IMAGES, normalised, "vmap"),
    "across the batch": (VECTORS, lambda: AcrossTheBatch(6, 3), "vmap"),
    "branching": (VECTORS, lambda: Branching(6, 3), "loop"),
}


def records_for(schema, count=12):
    subset = random_subset(count, schema.input_shape, 3)
    return subset_of(subset.records.x, subset.records.y.float()) if schema.target else subset


def pool_for(schema):
    x = torch.linspace(-1, 1, math.prod(schema.input_shape)).view(1, *schema.input_shape)
    return Means(x, torch.eye(task_of(schema).outputs)[:1])


def clipped_sum(trainer, subset, pool=None):
    job = trainer.job("a", 1, subset, pool)
    sums = trainer.engine.clipped_sums(job, trainer.engine.start(job), torch.arange(len(subset)))
    return torch.cat([own.flatten() for own in sums])


def change_of(trainer, model, subset, number=1, **fields):
    ((weights, _),) = trainer.train_all([trainer.job("a", number, subset, **fields)]).values()
    return torch.cat([(weights[key] - own).flatten() for key, own in model.state_dict().items()])


def gradients_by_hand(model, schema, subset, lam):
    """FedMix's derivative comes from double backward here, and not from our tangent rules."""
    task, pool, rows = task_of(schema), pool_for(schema), []
    weights = [own for own in model.parameters() if own.requires_grad]
    for x, y in zip(subset.records.x.split(1), subset.records.y.split(1), strict=True):
        z, tangent = torch.autograd.functional.jvp(model, (1 - lam) * x, pool.x, create_graph=True)
        loss = task.mixed_loss(z + lam * tangent, (1 - lam) * task.encode(y) + lam * pool.y)
        rows.append(torch.cat([own.flatten() for own in torch.autograd.grad(loss, weights)]))
    return torch.stack(rows)


@pytest.mark.parametrize("lam", [0.0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_the_sum_is_that_of_a_loop_over_records(name, lam):
    schema, make, way = MODELS[name]
    subset = records_for(schema)
    settings = BUDGET | ({"method.name": "fedmix", "method.lam": lam} if lam else {})
    gradients = gradients_by_hand(trainer_of(settings, schema, make)[1], schema, subset, lam)
    norms = gradients.norm(dim=1, keepdim=True)
    clip = float(norms.median())  # so that some are clipped, and some are not
    trainer, _ = trainer_of(settings | {"privacy.clip": clip}, schema, make)
    found = clipped_sum(trainer, subset, pool_for(schema))
    wanted = (gradients * (clip / norms).clamp(max=1)).sum(0)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5 * clip)
    engine = trainer.engine
    taken = "one pass" if engine.is_in_one_pass else "vmap" if engine.is_vectorised else "loop"
    assert taken == way or (lam and name not in ("convolutions", "table", "regression"))


@pytest.mark.parametrize("method", ["fedavg", "fedmix", "naivemix", "the paper's"])
@pytest.mark.parametrize("name", MODELS)
def test_no_record_moves_the_sum_by_more_than_the_clip(name, method):
    schema, make, _ = MODELS[name]
    paper = {"method.name": "fedmix", "method.expand": "loss"}
    settings = paper if method == "the paper's" else {"method.name": method}
    trainer, _ = trainer_of(BUDGET | settings | {"privacy.clip": 0.01}, schema, make)
    subset, pool = records_for(schema, 6), pool_for(schema)
    without = clipped_sum(trainer, Subset(subset.records, subset.rows[1:]), pool)
    moved = {}
    for scale in (1, 1e4, 1e25, math.inf, math.nan):
        x = subset.records.x.clone()
        x[0] *= scale
        moved[scale] = (clipped_sum(trainer, subset_of(x, subset.records.y), pool) - without).norm()
    assert moved[1] == pytest.approx(0.01, rel=1e-3)
    assert all(distance <= 0.01 * 1.001 for distance in moved.values())


@pytest.mark.parametrize("records", [0, 3, 400])
def test_the_noise_has_the_stated_variance_even_for_an_empty_batch(records):
    settings = BUDGET | {"privacy.clip": 0.5, "train.batch_size": 10, "train.steps": 4}
    trainer, model = trainer_of(settings, schema_of((10_000,)), lambda: nn.Linear(10_000, 2, False))
    blank = subset_of(torch.zeros(records, 10_000), torch.zeros(records, dtype=torch.int64))
    change = change_of(trainer, model, blank, noise=3.0, records=200)
    deviation = 3.0 * 0.5 * math.sqrt(4) / 10
    assert change.std() == pytest.approx(deviation, rel=0.02)
    assert stats.kstest(change / deviation, "norm").pvalue > 0.001


def test_each_record_joins_a_batch_by_itself():
    random = KeyedRandom(bytes(32))
    batches = [random.poisson_sample(50, 0.2) for _ in range(2000)]
    sizes = torch.tensor([*map(len, batches)]).double()
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 8), rel=0.07)
    assert stats.chisquare(torch.cat(batches).bincount()).pvalue > 0.001


def test_a_step_samples_at_the_rate_of_the_told_count():
    trainer, model = trainer_of(
        BUDGET | {"train.batch_size": 100, "privacy.clip": 0.001}, VECTORS, lambda: nn.Linear(6, 3)
    )
    alike = subset_of(torch.ones(4000, 6), torch.zeros(4000, dtype=torch.int64))
    lengths = [change_of(trainer, model, alike, n, noise=0.0, records=1000).norm() for n in (1, 2)]
    assert lengths[0] != lengths[1]
    assert lengths == pytest.approx([0.001 * 400 / 100] * 2, rel=0.15)


def test_a_benchmark_repeats_its_noise_and_a_site_never_does():
    def changes(settings):
        trainer, model = trainer_of(BUDGET | settings, VECTORS, lambda: nn.Linear(6, 3))
        subset = records_for(VECTORS)
        return [change_of(trainer, model, subset, n, noise=100.0, seed=5) for n in (1, 1, 2)]

    first, again, later = changes({})
    assert first.equal(again) and not first.allclose(later, atol=0.1)
    first, again, _ = changes({"data.source": "sites"})
    assert not first.allclose(again, atol=0.1)


def test_a_job_without_noise_is_not_trained():
    trainer, model = trainer_of(BUDGET, VECTORS)
    with pytest.raises(ValueError, match="noise"):
        change_of(trainer, model, records_for(VECTORS))


def audited_epsilon(noise, trials=200):
    """A lower bound at 99% confidence, from telling rounds with a canary from rounds without.

    The canary alone has the last input, and a huge one, so only it moves those two weights.
    """
    settings = BUDGET | {"train.batch_size": 1000, "train.steps": 2, "train.lr": 1e-4}
    trainer, model = trainer_of(settings, schema_of((3,)), lambda: nn.Linear(3, 2, False))
    x, y = random_subset(20, (3,)).records.x, torch.arange(20) % 2
    x[:, 2], x[0] = 0, torch.tensor([0, 0, 1e3])
    y[0] = model.weight[:, 2].argmin()
    canary = subset_of(x, y)
    full_pull = 2 * 1e-4 / 20

    def alarms(subset, first):
        rounds = range(first, first + trials)
        changes = [change_of(trainer, model, subset, n, noise=noise, records=20) for n in rounds]
        pulls = [(own[2] - own[5]) * (1 - 2 * y[0]) / math.sqrt(2) for own in changes]
        return sum(bool(pull > full_pull / 2) for pull in pulls)

    hits, false = alarms(canary, 1), alarms(Subset(canary.records, canary.rows[1:]), 1 + trials)
    least = stats.binomtest(hits, trials).proportion_ci(0.99).low
    most = stats.binomtest(false, trials).proportion_ci(0.99).high
    return math.log(max(least - 1e-5, 1e-9) / most)


def test_a_canary_audit_stays_under_epsilon_and_fails_with_the_noise_off():
    noise = noise_for(1.0, 1e-5, 1.0, 2)
    assert audited_epsilon(noise) < 1
    assert audited_epsilon(noise / 15) > 1
    assert audited_epsilon(0.0) > 3


def test_the_accountant_gives_known_figures():
    assert epsilon_of([Steps(1.0, 0.01, 400), Steps(1.0, 0.01, 600)], 1e-5) == pytest.approx(
        1.84, abs=0.005
    )
    # One Gaussian sum with a noise of 3.7306 costs exactly 1 (Balle and Wang, 2018).
    assert 1 <= epsilon_of([Steps(37.306, 1.0, 100)], 1e-5) <= 1.02


@pytest.mark.parametrize("epsilon", [0.05, 1.0, 8.0, 100.0])
def test_the_noise_uses_up_what_is_left_and_no_more(epsilon):
    before = [Steps(3 * noise_for(epsilon, 1e-5, 1.0, 1), 1.0, 1)]
    noise = noise_for(epsilon, 1e-5, 1.0, 50, before)
    spent = epsilon_of([*before, Steps(noise, 1.0, 50)], 1e-5)
    assert 0.99 * epsilon <= spent <= epsilon
    with pytest.raises(InputError, match="nothing left"):
        noise_for(epsilon * 0.9, 1e-5, 1.0, 1, [*before, Steps(noise, 1.0, 50)])


@pytest.mark.parametrize(
    ("settings", "way_out"),
    [
        ({"method.name": "localmix"}, "use fedmix"),
        ({"method.name": "mine.py:Mine"}, "use fedavg"),
        ({"method.name": "fedmix", "method.layer": "fc1"}, "mix the inputs"),
        ({"method.name": "fedmix", "means.group_size": 10}, "means.kind"),
        ({"method.name": "fedmix", "means.rehearse": 0.1}, "means.rehearse = 0"),
        ({"method.name": "fedmix", "means.rehearse_centres": 0.1}, "rehearse_centres = 0"),
        ({"method.name": "fedmix", "means.epsilon": 1.0}, "leave out means.epsilon"),
        ({"train.logit_adjust": True}, "set it to false"),
        ({"train.precision": "bf16"}, "fp32"),
        ({"aggregate.scaffold": True}, "scaffold = false"),
        ({"stopping.holdout": 0.1}, "holdout = 0"),
        ({"personal.epochs": 1}, "leave out personal.epochs"),
        ({"data.source": "shakespeare"}, "other data"),
    ],
)
def test_what_a_budget_cannot_cover_is_refused_with_the_way_out(settings, way_out):
    with pytest.raises(InputError, match=f"cannot cover.*{way_out}"):
        load_experiment("demo", {"privacy.epsilon": 1.0} | settings)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm2d(2),
        lambda: nn.BatchNorm2d(2, track_running_stats=False),
        lambda: nn.InstanceNorm2d(2, track_running_stats=True),
    ],
)
def test_a_model_that_keeps_statistics_is_refused_unless_they_are_frozen(layer):
    with pytest.raises(InputError, match="GroupNorm"):
        trainer_of(BUDGET, IMAGES, lambda: nn.Sequential(layer(), convolutions()))
    frozen = layer().requires_grad_(False).eval()
    trainer, model = trainer_of(BUDGET, IMAGES, lambda: nn.Sequential(frozen, convolutions()))
    assert change_of(trainer, model, records_for(IMAGES), noise=1.0).isfinite().all()


def test_the_head_that_comes_before_tuning_has_a_share_of_the_budget():
    settings = {"data.source": "sites", "model.tune": "lora", "privacy.epsilon": 3.0}
    head = for_head(load_experiment("demo", settings))
    assert (head.privacy.epsilon, head.privacy.share, head.stopping.holdout) == (3.0, 0.5, 0.0)


def test_a_benchmarks_head_and_tuning_together_stay_within_the_budget():
    settings = {"model.name": "hf:any", "model.tune": "lora", "privacy.epsilon": 3.0}
    tuning = load_experiment("demo", settings | {"rounds": 20})
    head, records = for_head(tuning), 50  # so few that each is in every step
    history = [
        Steps(benchmark_noise(run, records), 1.0, run.rounds * run.train.steps)
        for run in (head, tuning)
    ]
    assert 2.8 < epsilon_of(history, 1e-5) <= 3


def test_the_default_rate_follows_the_noise_and_the_clip():
    def rate(records, settings=None):
        experiment = load_experiment("demo", BUDGET | (settings or {}))
        return choices_for(experiment, VECTORS.model_copy(update={"records": records}))["train.lr"]

    assert rate(4000) == pytest.approx(2 * rate(2000), rel=0.1)
    assert rate(4000, {"privacy.clip": 2.0}) == pytest.approx(rate(2000), rel=0.1)
    assert rate(4000, {"privacy.epsilon": 8.0}) > 4 * rate(4000)
    assert rate(10**7) == rate(10**8) == 1


@pytest.mark.slow
def test_opacus_is_imported_only_when_asked_and_leaves_logging_alone():
    program = """
import logging, sys, fedmix_client.runner
from fedmix_common.accountant import Steps, epsilon_of
assert "opacus" not in sys.modules
epsilon_of([Steps(5.0, 1.0, 1)], 1e-5)
assert "opacus" in sys.modules and not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", program], check=True)
