"""Models in the forms that people bring."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedmix_common.data.records import Means
from fedmix_common.errors import InputError
from fedmix_common.models.derivative import warn_of_no_derivative
from support.federation import small
from support.networks import Custom
from support.tiny import random_subset, schema_of, train, trainer_of

ROWS = schema_of((4,), 3)
POOL = Means(torch.linspace(-1, 1, 8).view(2, 4), torch.eye(3)[:2])
SHARE = random_subset(21, (4,), 3)  # its last batch is one record


def two_layers(forward, inputs=4, classes=3):
    return Custom(forward, body=nn.Linear(inputs, 5), head=nn.Linear(5, classes))


def usual(m, x):
    return m.head(m.body(x).relu())


FORMS = {
    "tuple in training": lambda out, training: (out, out / 2) if training else out,
    "list": lambda out, _: [out, None],
    "dict": lambda out, _: {"hidden": -out, "logits": out},
    "attribute": lambda out, _: SimpleNamespace(logits=out),
    "squeezed": lambda out, _: out.squeeze(),
}


@pytest.mark.parametrize("settings", [{}, {"method.name": "fedavg"}, {"method.layer": "body"}])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_output_trains_and_scores_as_a_tensor_does(form, settings):
    def outcome(forward):
        trainer, _ = trainer_of(settings, ROWS, lambda: two_layers(forward))
        trainer.load(state := train(trainer, SHARE, trainer.means("a", 1, SHARE))[0])
        return state, trainer.evaluate(random_subset(129, (4,), 3)).loss

    found = outcome(lambda m, x: FORMS[form](usual(m, x), m.training))
    torch.testing.assert_close(found, outcome(usual), rtol=0, atol=0)


def test_an_output_without_logits_is_refused():
    with pytest.raises(InputError, match="returned a dict without logits"):
        trainer_of({}, ROWS, lambda: two_layers(lambda m, x: {"out": usual(m, x)}))


def under_no_grad(m, x):
    with torch.no_grad():
        hidden = m.body(x)
    return m.head(hidden.sin())


def detached(m, x):
    return m.head(m.body(x).detach())


@pytest.mark.parametrize(
    ("forward", "settings", "warnings"),
    [
        (under_no_grad, {}, 1),
        (detached, {"method.expand": "loss"}, 1),
        (detached, {"method.layer": "body"}, 1),
        (under_no_grad, {"method.layer": "body"}, 0),
        (under_no_grad, {"method.name": "naivemix"}, 0),
        (usual, {}, 0),
    ],
)
def test_a_lost_derivative_is_told_before_training(forward, settings, warnings, caplog):
    warn_of_no_derivative.cache_clear()
    trainer, _ = trainer_of({"model.name": "custom"} | settings, ROWS, lambda: two_layers(forward))
    assert caplog.text.count("FedMix term is zero") == warnings
    train(trainer, SHARE, trainer.means("a", 1, SHARE))
    assert caplog.text.count("FedMix term is zero") == warnings


def test_a_derivative_that_is_lost_only_in_training_is_told_then(caplog):
    def forward(m, x):
        return detached(m, x) if m.training else usual(m, x)

    warn_of_no_derivative.cache_clear()
    train(trainer_of({}, ROWS, lambda: two_layers(forward))[0], SHARE, POOL)
    assert caplog.text.count("FedMix term is zero") == 1


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_model_without_a_second_derivative_ends_the_run_as_bad_input(lab):
    def forward(m, x):
        return m.head(checkpoint(torch.tanh, m.body(x.flatten(1)), use_reentrant=True))

    with pytest.raises(InputError, match="Give any checkpoint use_reentrant=False"):
        lab.train(small(), model=lambda _, classes: two_layers(forward, 64, classes))


def freeze_body(model):
    model[0].requires_grad_(False).eval()


@pytest.mark.parametrize(
    ("prepare", "is_frozen"),
    [
        (freeze_body, True),
        (lambda model: freeze_body(model.eval()), True),
        (lambda model: model[0][1].eval(), True),
        (lambda model: model.eval(), False),  # as loaders return them
        (lambda model: model[0].eval(), False),
        (lambda model: model[0].requires_grad_(False), False),  # as in PyTorch
    ],
)
def test_frozen_statistics_stay_and_others_move(prepare, is_frozen):
    def make():
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), nn.Linear(5, 3))
        prepare(model)
        return model

    trainer, model = trainer_of({}, ROWS, make)
    trainer.evaluate(SHARE)
    state, _ = train(trainer, SHARE, POOL)
    assert torch.equal(state["0.1.running_var"], torch.ones(5)) == is_frozen
    assert not torch.equal(state["1.weight"], model[1].weight)
