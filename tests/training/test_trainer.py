from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedmix_client.engines import batches
from fedmix_client.engines.loss_log import LossLog
from fedmix_client.engines.replica import Interrupted
from fedmix_common.data.records import Means
from fedmix_common.errors import DivergedError
from fedmix_common.experiment.learning import Train
from fedmix_common.experiment.loading import from_keys
from support.networks import CARRIED, DIFFERENTIATED, Custom, around
from support.tiny import Scalar, random_subset, schema_of, subset_of, train, trainer_of

IMAGES = schema_of((2, 6, 6), 3, "image")
POOL = Means(torch.linspace(-1, 1, 288).view(4, 2, 6, 6), torch.eye(3)[[0, 1, 2, 0]])


def images(count, seed=0):
    return random_subset(count, IMAGES.input_shape, 3, seed)


@pytest.mark.parametrize(
    ("keys", "make"),
    [
        ({"train.momentum": 0.9}, partial(torch.optim.SGD, momentum=0.9)),
        ({"train.optimiser": "adamw"}, torch.optim.AdamW),
    ],
    ids=["sgd", "adamw"],
)
def test_the_update_is_torchs(keys, make):
    def make_model():  # BatchNorm cancels a bias, whose gradient is then noise that Adam magnifies
        model = CARRIED["batch norm"]()
        model[0].bias = None
        return model

    settings = {"train.lr": 0.03, "train.weight_decay": 0.1, **keys}
    settings |= {"method.name": "fedavg", "train.epochs": 4}
    trainer, model = trainer_of(settings, IMAGES, make_model)
    share = images(8)
    train(trainer, share, client="b")  # the optimiser must forget it
    optimiser = make(model.parameters(), 0.03, weight_decay=0.1)
    for _ in range(4):
        optimiser.zero_grad()
        F.cross_entropy(model(share.records.x), share.records.y).backward()
        optimiser.step()
    torch.testing.assert_close(train(trainer, share)[0], dict(model.state_dict()))


def remembering():
    def forward(m, x):
        m.calls += 1
        return x * m.calls.clone()

    layer = Custom(forward)
    layer.register_buffer("calls", torch.zeros(()), persistent=False)
    return around(layer)


@pytest.mark.parametrize("make", [CARRIED["dropout"], DIFFERENTIATED["branching"], remembering])
def test_a_result_does_not_depend_on_earlier_work(make):
    settings = {"train.lr": 0.1, "train.augment": True, "train.momentum": 0.5, "method.mu": 0.1}
    (fresh, _), (used, model) = (trainer_of(settings, IMAGES, make) for _ in range(2))
    start = {name: own.clone() for name, own in model.state_dict().items()}
    used.load(train(used, images(13, seed=1), POOL, client="b")[0])
    used.evaluate(images(3))
    used.load(model.state_dict())
    train(used, images(1), POOL, client="c")
    wanted = train(fresh, images(25), POOL)
    torch.testing.assert_close(train(used, images(25), POOL), wanted, rtol=0, atol=0)
    torch.testing.assert_close(dict(model.state_dict()), start, rtol=0, atol=0)
    assert train(used, images(25), POOL, round_number=2)[1] != wanted[1]


def test_evaluation_and_hidden_means_use_the_loaded_weights():
    trainer, model = trainer_of({"method.layer": "1"}, IMAGES, CARRIED["smooth"])
    share = images(7)
    model.load_state_dict(train(trainer, share)[0])
    trainer.load(model.state_dict())
    train(trainer, share)
    hidden = model[:2](share.records.x).mean(0, keepdim=True)
    torch.testing.assert_close(trainer.means("a", 2, share).x, hidden)
    train(trainer, share)
    loss = F.cross_entropy(model(share.records.x), share.records.y)
    assert trainer.evaluate(share).loss == pytest.approx(loss.item())


@pytest.mark.parametrize("count", [1, 9, 11])
@pytest.mark.parametrize("method", ["fedavg", "localmix", "fedmix"])
@pytest.mark.parametrize("name", ["smooth", "batch norm 1d"])
def test_small_clients_train(name, method, count):
    trainer, model = trainer_of({"method.name": method, "train.lr": 0.1}, IMAGES, CARRIED[name])
    state, loss = train(trainer, images(count), POOL)
    assert 0 < loss < 3
    assert not any(torch.equal(state[n], p) for n, p in model.named_parameters() if p.dim() > 1)


@pytest.mark.parametrize(("count", "batches_seen"), [(1, 0), (4, 0), (5, 1), (12, 1), (15, 2)])
def test_batch_norm_never_takes_statistics_from_a_handful(count, batches_seen):
    trainer, _ = trainer_of({}, IMAGES, CARRIED["batch norm"])
    assert train(trainer, images(count), POOL)[0]["1.num_batches_tracked"] == batches_seen


@pytest.mark.parametrize(("norm", "distinct"), [(nn.Identity, 1), (nn.BatchNorm2d, 4)])
def test_only_batch_norm_gets_a_mean_for_each_record(norm, distinct):
    seen = []

    def make():
        model = around(norm(4))
        model.register_forward_pre_hook(lambda layer, given: seen.append(given[0]))
        return model

    trainer, _ = trainer_of({"method.name": "naivemix", "train.batch_size": 50}, IMAGES, make)
    train(trainer, subset_of(torch.zeros(50, 2, 6, 6), [0] * 50), POOL)
    assert len(seen[-1].unique(dim=0)) == distinct


def test_frozen_and_unused_parameters_stay_as_they_are():
    def make():
        model = CARRIED["partly frozen"]()
        model.unused = nn.Parameter(torch.ones(2))
        return model

    settings = {"train.weight_decay": 0.1, "train.momentum": 0.5, "method.mu": 0.1}
    trainer, model = trainer_of(settings, IMAGES, make)
    state, _ = train(trainer, images(12), POOL)
    same = {name for name, own in model.state_dict().items() if torch.equal(own, state[name])}
    assert same == {"unused", "0.weight", "0.bias"}


@pytest.mark.parametrize("expand", ["logits", "loss"])
@pytest.mark.parametrize("name", ["residual", "layer norm", "lstm", "hooked"])
def test_bf16_stays_close_to_fp32(name, expand):
    def update(precision):
        settings = {"train.precision": precision, "method.expand": expand, "method.lam": 0.3}
        trainer, model = trainer_of(settings, IMAGES, (CARRIED | DIFFERENTIATED)[name])
        assert trainer.engine.replica.precision == precision
        state, _ = train(trainer, images(10), POOL)
        return torch.cat([(state[n] - p).flatten() for n, p in model.named_parameters()])

    wide, narrow = update("fp32"), update("bf16")
    assert narrow.dtype == torch.float32
    assert 0 < (wide - narrow).norm() < 0.1 * wide.norm()


def test_an_interruption_stops_between_steps():
    trainer, _ = trainer_of({}, IMAGES, CARRIED["smooth"])
    wanted = train(trainer, images(50), POOL)
    with pytest.raises(Interrupted):
        trainer.train_all(
            [trainer.job("a", 1, images(50), POOL)], iter([False, False, True]).__next__
        )
    torch.testing.assert_close(train(trainer, images(50), POOL), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("epochs", [1, 3])
def test_an_overflow_is_blamed_on_the_rate(epochs):
    settings = {"train.lr": 1e30, "train.epochs": epochs}
    trainer, _ = trainer_of(settings, schema_of((1,)), Scalar)
    with pytest.raises(DivergedError, match=r"round 1: client a.*train\.lr"):
        train(trainer, subset_of([[1e6]], [1]))


def test_one_runaway_step_is_caught_though_the_mean_looks_healthy():
    log = LossLog(from_keys({"method.expand": "loss"}), "a", 1, [torch.ones(1)])
    log.add(torch.tensor([1.5, -0.5, 2.0]), 3)
    log.fetch()
    assert log.mean() == 1
    log.add(torch.tensor([1.5, -9.0, 12.0]), 3)
    with pytest.raises(DivergedError, match="reached -9"):
        log.mean()


def test_the_papers_formula_is_stopped_when_it_runs_away_and_ours_does_not():
    share, pool = subset_of([[1.0]], [1]), Means(torch.tensor([[-9.0]]), torch.tensor([[0.0, 1.0]]))
    settings = {"method.lam": 0.2, "train.epochs": 20, "train.lr": 0.5}
    paper, _ = trainer_of({**settings, "method.expand": "loss"}, schema_of((1,)), Scalar)
    with pytest.raises(DivergedError, match="no lower bound"):
        train(paper, share, pool)
    assert train(trainer_of(settings, schema_of((1,)), Scalar)[0], share, pool)[1] >= 0


@pytest.mark.parametrize(("fewest", "last"), [(1, [10, 3]), (3, [10, 3]), (5, [10, 13])])
def test_an_epoch_holds_each_record_once_across_blocks(fewest, last):
    def read(subset, positions, rng):
        return positions, positions

    read.schema, rng = schema_of((2**15 - 2,)), np.random.default_rng(0)
    blocks = list(batches.draw_blocks(images(73), Train(epochs=1), fewest, read, rng, 1))
    drawn = [x for block in blocks for x, _ in block]
    assert len(blocks) == 3
    assert sorted(torch.cat(drawn).tolist()) == list(range(73))
    assert [len(batch) for batch in drawn[-2:]] == last


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 161).view(2, 8, 10)
    padded = F.pad(image, [1] * 4)
    crops = [padded[:, top : top + 8, left : left + 10] for top in range(3) for left in range(3)]
    wanted = torch.stack(crops + [crop.flip(2) for crop in crops])
    found = batches.crop_and_flip(image.expand(300, -1, -1, -1), np.random.default_rng(0))
    assert torch.equal(found.unique(dim=0), wanted.unique(dim=0))


def test_evaluation_is_never_augmented():
    plain, augmented = (
        trainer_of({"train.augment": on}, IMAGES, CARRIED["smooth"])[0] for on in (False, True)
    )
    assert plain.evaluate(images(9)) == augmented.evaluate(images(9))
    assert train(plain, images(9))[1] != train(augmented, images(9))[1]
