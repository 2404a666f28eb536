"""What must be true of the losses whatever computes them, and the public function's checks."""

import pytest
import torch
from torch.nn import functional as F

from fedmix import fedmix_loss
from fedmix_common.errors import InputError
from fedmix_common.methods.targets import mixed_targets
from fedmix_common.tasks.classification import Classification, project_to_simplex
from support.networks import CARRIED, CLASSES, DIFFERENTIATED

both_forms = pytest.mark.parametrize("expand", ["logits", "loss"])


@pytest.fixture(
    params=[CARRIED["smooth"], DIFFERENTIATED["masked attention"]], ids=["fast", "general"]
)
def model(request):
    torch.manual_seed(0)
    return request.param().double()


@pytest.fixture
def batch():
    torch.manual_seed(1)
    x, foreign = torch.randn(2, 4, 2, 6, 6).double()
    return x, torch.tensor([0, 1, 2, 0]), foreign, F.one_hot(torch.tensor([2, 2, 1, 0])).double()


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])


@both_forms
def test_lam_zero_is_fedavg(model, batch, expand):
    loss, plain = (
        fedmix_loss(model, *batch, 0.0, expand),
        F.cross_entropy(model(batch[0]), batch[1]),
    )
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(gradient(model, loss), gradient(model, plain))


@both_forms
def test_duplicating_the_batch_changes_nothing(model, batch, expand):
    once = fedmix_loss(model, *batch, 0.2, expand)
    twice = fedmix_loss(model, *(torch.cat([part, part]) for part in batch), 0.2, expand)
    torch.testing.assert_close(once, twice)
    torch.testing.assert_close(gradient(model, once), gradient(model, twice))


@both_forms
def test_the_derivative_term_reaches_the_weights(model, batch, expand):
    full, without = (gradient(model, fedmix_loss(model, *batch, 0.2, e)) for e in (expand, "none"))
    assert (full - without).norm() > 0.02 * without.norm()


@both_forms
def test_halving_lam_quarters_the_error_against_mixup(model, batch, expand):
    x, y, foreign, foreign_y = batch

    def error(lam):
        target = (1 - lam) * F.one_hot(y).double() + lam * foreign_y
        mixup = F.cross_entropy(model((1 - lam) * x + lam * foreign), target)
        return (fedmix_loss(model, *batch, lam, expand) - mixup).item()

    assert error(0.002) / error(0.001) == pytest.approx(4, rel=0.05)


def test_the_papers_loss_on_a_mean_is_the_mean_of_the_losses_on_its_members(model, batch):
    x, y, foreign, foreign_y = batch
    on_mean = fedmix_loss(model, x, y, foreign.mean(0)[None], foreign_y.mean(0)[None], 0.2, "loss")
    members = zip(foreign.split(1), foreign_y.split(1), strict=True)
    of_members = sum(fedmix_loss(model, x, y, *member, 0.2, "loss") for member in members) / 4
    torch.testing.assert_close(on_mean, of_members)
    torch.testing.assert_close(gradient(model, on_mean), gradient(model, of_members))


@both_forms
def test_the_loss_can_be_evaluated_without_gradients(model, batch, expand):
    with torch.no_grad():
        quiet = fedmix_loss(model, *batch, 0.2, expand)
    assert not quiet.requires_grad
    torch.testing.assert_close(quiet, fedmix_loss(model, *batch, 0.2, expand).detach())


def test_projection_finds_the_nearest_distribution():
    rows = torch.tensor([[0.2, 0.3, 0.5], [1.0, 0.4, -0.4], [0.2, 0.1, 0.1], [3.0, 0.0, 1.0]])
    wanted = torch.tensor([[0.2, 0.3, 0.5], [0.8, 0.2, 0.0], [0.4, 0.3, 0.3], [1.0, 0.0, 0.0]])
    torch.testing.assert_close(project_to_simplex(rows), wanted)


@pytest.mark.parametrize("log_prior", [None, torch.tensor([-0.1, -3.0, -4.0])])
def test_a_negative_noisy_label_cannot_push_the_loss_below_zero(log_prior):
    task, own = Classification(3), torch.eye(3)[:1]
    targets = mixed_targets(task, own, None, torch.tensor([[-0.4, 2.4, -1.0]]), 0.5)
    if log_prior is not None:
        own_part = (0.5 * own).minimum(targets.total)
        targets = targets._replace(log_prior=log_prior, own_part=own_part)
    torch.testing.assert_close(targets.total, torch.tensor([[0.05, 0.95, 0.0]]))
    assert targets.loss(task, torch.tensor([[0.0, 0.0, -1e4]])) > 0
    assert targets.loss(task, torch.tensor([[-1e4, 0.0, 0.0]])) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lam": 1.0}, "lam must be"),
        ({"lam": float("nan")}, "lam must be"),
        ({"expand": "logit"}, "one of logits, loss, none"),
        ({"y": torch.eye(CLASSES)[[0, 1, 2, 0]]}, "class index"),
        ({"y": torch.tensor([0, 1, 2, 3])}, "from 0 to 2"),
        ({"x": torch.zeros(4, 2, 6, 6, dtype=torch.uint8)}, "float inputs"),
        ({"mean_x": torch.zeros(2, 6, 6)}, "rows like those of x"),
        ({"mean_x": torch.zeros(3, 2, 6, 6), "mean_y": torch.eye(3)}, "1 mean or one for each"),
        ({"mean_y": torch.eye(4)}, "3 classes, but the labels have 4"),
    ],
)
def test_bad_arguments_are_named(batch, change, message):
    arguments = dict(zip(("x", "y", "mean_x", "mean_y"), batch, strict=True), lam=0.1) | change
    with pytest.raises(InputError, match=message):
        fedmix_loss(CARRIED["smooth"]().double(), **arguments)
