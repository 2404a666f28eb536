"""Each method's step, against arithmetic done by hand on a model of one weight."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedmix_common.data.records import Means, Subset
from fedmix_common.errors import InputError
from fedmix_common.methods.rehearsal import OwnSpread
from fedmix_common.tasks.classification import Classification
from support.tiny import Scalar, schema_of, subset_of, train, trainer_of

# The client holds x = 1 of class 0. The foreign record or mean is x = 2 of class 1.
BOTH = subset_of([[1.0], [2.0]], [0, 1])
LOCAL, OTHER = (Subset(BOTH.records, torch.tensor([row])) for row in (0, 1))
POOL = Means(torch.tensor([[2.0]]), torch.tensor([[0.0, 1.0]]))
LAM = {"method.lam": 0.25}


def s(z):
    return 1 / (1 + math.exp(-z))


def entropy(z, first):
    return -first * math.log(s(z)) - (1 - first) * math.log(s(-z))


def step(settings, share=LOCAL, pool=POOL, **options):
    trainer, _ = trainer_of(settings, schema_of((1,)), Scalar)
    state, loss = train(trainer, share, pool, {"a": LOCAL, "b": OTHER}, **options)
    return pytest.approx((state["w"].item(), loss), rel=1e-5)


def after(z, first):
    """The weight after one step of rate 1, and the loss, when the first logit is z w."""
    return 1 - (s(z) - first) * z, entropy(z, first)


def test_fedavg():
    assert step({"method.name": "fedavg"}) == after(1, 1)


def test_naivemix_mixes_with_the_mean():
    assert step({"method.name": "naivemix", **LAM}) == after(1.25**2, 0.75)


def test_globalmix_mixes_with_another_clients_record():
    assert step({"method.name": "globalmix", **LAM}, pool=None) == after(1.25**2, 0.75)


def test_globalmix_without_other_clients_is_refused():
    trainer, _ = trainer_of({"method.name": "globalmix"}, schema_of((1,)), Scalar)
    with pytest.raises(InputError, match="other clients"):
        train(trainer, LOCAL)


def test_localmix_mixes_each_record_with_another():
    (w1, loss1), (w2, loss2) = after(1.25**2, 0.75), after(1.75**2, 0.25)
    assert step({"method.name": "localmix", **LAM}, BOTH) == ((w1 + w2) / 2, (loss1 + loss2) / 2)


def test_fedmix_expands_the_logits():
    assert step(LAM) == after(0.75**2 + 0.25 * (2 * 0.75 * 2), 0.75)


def test_fedmix_expands_the_loss():
    z, t, factor = 0.75**2, 2 * 0.75 * 2, 0.25 * 0.75
    w, loss = after(z, 0.75)
    slope = factor * t * (s(z) - 1 + s(z) * s(-z) * z)
    assert step({**LAM, "method.expand": "loss"}) == (w - slope, loss + factor * (s(z) - 1) * t)


def test_fedmix_without_its_term():
    assert step({**LAM, "method.expand": "none"}) == after(0.75**2, 0.75)


@pytest.mark.parametrize("pool", [None, Means(torch.zeros(0, 1), torch.zeros(0, 2))])
def test_no_means_is_plain_training(pool):
    assert step(LAM, pool=pool) == after(1, 1)


@pytest.mark.parametrize(
    ("settings", "z", "first"),
    [({"method.name": "fedprox"}, 1, 1), ({"method.name": "naivemix", **LAM}, 1.25**2, 0.75)],
)
def test_the_proximal_term_combines_with_any_method(settings, z, first):
    w, loss = after(z, first)
    second_w = w - (s(z * w) - first) * z - 0.5 * (w - 1)
    second_loss = entropy(z * w, first) + 0.25 * (w - 1) ** 2
    found = step({**settings, "method.mu": 0.5, "train.epochs": 2})
    assert found == (second_w, (loss + second_loss) / 2)


def test_the_own_means_control_ignores_the_pool():
    assert step({**LAM, "means.source": "own"}) == after(0.75**2 + 0.25 * 1.5, 1)


def test_the_noise_control_mixes_gaussian_inputs_and_uniform_labels():
    inputs = []

    def make():
        model = nn.Linear(400, 2)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        model.register_forward_pre_hook(lambda layer, given: inputs.append(given[0]))
        return model

    settings = {"method.name": "naivemix", "means.source": "noise", **LAM}
    trainer, _ = trainer_of(settings, schema_of((400,)), make)
    state, _ = train(trainer, subset_of(torch.zeros(1, 400), [0]))
    assert inputs[-1].std().item() == pytest.approx(0.25, rel=0.15)
    assert state["bias"].tolist() == pytest.approx([0.375, -0.375])  # the target is (7/8, 1/8)


def test_logit_adjustment_touches_only_the_local_labels_term():
    z, shift = 1.25**2, math.log(1.01) - math.log(0.01)
    slope = 0.75 * (s(z + shift) - 1) + 0.25 * s(z)
    loss = 0.75 * entropy(z + shift, 1) + 0.25 * entropy(z, 0)
    found = step({"method.name": "naivemix", "train.logit_adjust": True, **LAM})
    assert found == (1 - slope * z, loss)


def test_logit_adjustment_is_relative_to_the_pools_prior():
    settings = {"method.name": "naivemix", "train.logit_adjust": True, **LAM}
    as_skewed = Means(POOL.x, POOL.y, torch.tensor([1.0, 0.0]))
    assert step(settings, pool=as_skewed) == after(1.25**2, 0.75)
    assert step(settings, pool=None) == after(1, 1)  # nobody shared a mean


def test_rehearsal_adds_means_whose_spread_is_restored():
    """Means of 4 at 1.5 and 2.5 stand for records at 1 and 3, of which one joins the batch."""
    pool = Means(torch.tensor([[1.5], [2.5]]), torch.tensor([[0.0, 1.0]] * 2))
    settings = {"method.lam": 0.0, "means.group_size": 4, "means.rehearse": 0.1}
    outcomes = [
        (1 - (s(1) - 1) - 0.1 * s(z) * z, entropy(1, 1) + 0.1 * entropy(z, 0)) for z in (1, 9)
    ]
    settings |= {"train.batch_size": 2, "train.lr_decay": 1.0}
    found = [step(settings, pool=pool, round_number=number) for number in range(1, 9)]
    assert {outcomes.index(each) for each in found} == {0, 1}


def centres(shares, *spread):
    """Class 0 is at 1, and class 1 at 2."""
    return Means(torch.tensor([[1.0], [2.0]]), torch.eye(2), None, torch.tensor(shares), *spread)


def rehearsed(settings, pool, outcomes, share=LOCAL):
    """Which of the `outcomes` 12 rounds have."""
    fixed = {"method.lam": 0.0, "means.kind": "centres", "train.batch_size": 2}
    settings = fixed | {"train.lr_decay": 1.0} | settings
    return {outcomes.index(step(settings, share, pool, round_number=n)) for n in range(1, 13)}


def test_a_signed_sum_is_rehearsed_on_both_sides_of_its_centre():
    pool = centres([0.5, 0.5], torch.tensor([[1.0]]), torch.tensor([1]))
    outcomes = [
        (1 - (s(1) - 1) - 0.1 * s(z) * z, entropy(1, 1) + 0.1 * entropy(z, 0)) for z in (1, 9)
    ]
    assert rehearsed({"means.rehearse": 0.1}, pool, outcomes) == {0, 1}


@pytest.mark.parametrize(("lacking", "weight"), [(0.5, 0.05), (0.05, 0.0)])
def test_centres_are_rehearsed_as_far_as_the_client_lacks_their_class(lacking, weight):
    outcome = 1 - (s(1) - 1) - weight * s(4) * 4, entropy(1, 1) + weight * entropy(4, 0)
    pool, outcomes = centres([1 - lacking, lacking]), [outcome]
    assert rehearsed({"means.rehearse_centres": 0.1}, pool, outcomes) == {0}


def test_a_rehearsed_centre_has_the_spread_of_the_clients_records():
    x, rng = torch.tensor([[5.0], [7.0]]).repeat(200, 1), np.random.default_rng(0)
    client = SimpleNamespace(
        task=Classification(2),
        class_counts=torch.tensor([400.0, 0.0]),
        records=400,
        name="a",
        subsets={"a": None},
        random=lambda purpose: rng,
        read=lambda subset, positions, rng: (x[positions], torch.zeros_like(positions)),
    )
    drawn = OwnSpread(0.1).draw_means(centres([0.5, 0.5]), client)
    assert drawn.x.round().unique().tolist() == [1, 3] and drawn.y[:, 1].all()


def test_centres_are_mixed_in_by_their_share_of_the_records():
    settings = {"method.name": "naivemix", "means.kind": "centres", **LAM}
    assert rehearsed(settings, centres([1e-6, 1.0]), [after(1.25**2, 0.75)]) == {0}


def test_the_rate_decays_by_round():
    found = step({"method.name": "fedavg", "train.lr_decay": 0.5}, round_number=3)
    assert found == (1 - 0.25 * (s(1) - 1), entropy(1, 1))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"train.schedule": "cosine", "rounds": 3}, [1, 0.75, 0.25]),
        ({"train.schedule": "cosine", "rounds": 5, "train.warmup": 2}, [0.5, 1, 1, 0.75, 0.25]),
        ({"train.lr_decay": 0.5, "train.warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 0.5, 0.25]),
    ],
)
def test_the_rate_follows_its_schedule(settings, rates):
    for number, rate in enumerate(rates, 1):
        found = step({"method.name": "fedavg", **settings}, round_number=number)
        assert found == (1 - rate * (s(1) - 1), entropy(1, 1))


@pytest.mark.parametrize("records", [1, 3, 50])
def test_steps_are_as_many_whatever_a_client_holds(records):
    w, losses = 1, []
    for _ in range(3):
        losses.append(entropy(w, 1))
        w -= s(w) - 1
    trainer, _ = trainer_of(
        {"method.name": "fedavg", "train.steps": 3, "train.batch_size": 2}, schema_of((1,)), Scalar
    )
    state, loss = train(trainer, subset_of([[1.0]] * records, [0] * records))
    assert (state["w"].item(), loss) == pytest.approx((w, sum(losses) / 3))


def two_layers():
    below = nn.Linear(1, 1, bias=False)
    nn.init.constant_(below.weight, 0.5)
    return nn.Sequential(below, Scalar())


@pytest.mark.parametrize(
    ("method", "z"),
    [("naivemix", 0.625**2), ("globalmix", 0.625**2), ("fedmix", 0.375**2 + 0.25 * 0.75)],
)
def test_hidden_mixing_trains_the_layers_above_and_then_all(method, z):
    settings = {"method.name": method, "method.layer": "0", **LAM}
    trainer, _ = trainer_of(settings, schema_of((1,)), two_layers)
    pool = trainer.means("b", 1, OTHER)
    state, _ = train(trainer, LOCAL, pool, {"a": LOCAL, "b": OTHER})
    w, _ = after(z, 0.75)
    error = s(w * 0.25) - 1
    assert pool.x.tolist() == [[1.0]]
    assert state["1.w"].item() == pytest.approx(w - error * 0.25)
    assert state["0.weight"].item() == pytest.approx(0.5 - error * w)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.symbols = nn.Embedding(2, 4), nn.Embedding(3, 4)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.after_embedding(self.symbols(tokens))

    def after_embedding(self, embedded):
        return self.head((embedded + self.places(torch.arange(2))).tanh().flatten(1))


@pytest.mark.parametrize("method", ["naivemix", "globalmix"])
def test_text_mixes_the_embedding_of_its_tokens(method):
    both = subset_of([[0, 1], [2, 1]], [1, 2])
    local, other = (Subset(both.records, torch.tensor([row])) for row in (0, 1))
    trainer, model = trainer_of({"method.name": method, **LAM}, schema_of((2,), 3, "text"), Text)
    state, _ = train(trainer, local, trainer.means("b", 0, other), {"a": local, "b": other})
    embedded = model.symbols(both.records.x)
    logits = model.after_embedding(0.75 * embedded[:1] + 0.25 * embedded[1:])
    F.cross_entropy(logits, torch.tensor([[0, 0.75, 0.25]])).backward()
    torch.testing.assert_close(state, {n: p - p.grad for n, p in model.named_parameters()})
