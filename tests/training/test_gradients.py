"""Both losses' weight gradients, on both paths, against an independent reference."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedmix import fedmix_loss, make_means
from fedmix_common.methods.losses import EXPANSIONS
from fedmix_common.methods.targets import mixed_targets
from fedmix_common.models import resolve_factory
from fedmix_common.models.mix_point import MixPoint
from fedmix_common.tangent import Lineariser
from fedmix_common.tasks import Classification
from support.networks import CARRIED, CLASSES, DIFFERENTIATED, PIECEWISE, around

LAM = 0.3
NETWORKS = CARRIED | DIFFERENTIATED


def normalised(x, dims, weight, bias, eps, trailing):
    centred = x - x.mean(dims, keepdim=True)
    out = centred / (centred.square().mean(dims, keepdim=True) + eps).sqrt()
    spread = (..., *[None] * trailing)
    return out if weight is None else out * weight[spread] + bias[spread]


class Elementary(TorchFunctionMode):
    """Spells out the layers whose higher derivatives PyTorch lacks."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        affine = [kwargs.get(name) for name in ("weight", "bias", "eps")]
        if func is F.batch_norm and kwargs["training"]:
            x = args[0]
            return normalised(x, [0, *range(2, x.dim())], *affine, x.dim() - 2)
        if func is F.instance_norm:
            return normalised(args[0], [2, 3], *affine, 2)
        if func is F.layer_norm:
            return normalised(args[0], list(range(-len(args[1]), 0)), *affine, 0)
        if func is F.hardsigmoid:
            return (args[0] / 6 + 0.5).clamp(0, 1)
        return func(*args, **kwargs)


def reference_loss(model, x, y, mean_x, mean_y, expand):
    with Elementary(), sdpa_kernel(SDPBackend.MATH):
        z, t = torch.autograd.functional.jvp(
            lambda point: model(point), (1 - LAM) * x, mean_x.expand_as(x), create_graph=True
        )
    one_hot = F.one_hot(y, CLASSES).double()
    target = (1 - LAM) * one_hot + LAM * mean_y
    if expand == "logits":
        return F.cross_entropy(z + LAM * t, target)
    term = ((z.softmax(1) - one_hot) * t).sum(1).mean()
    return F.cross_entropy(z, target) + LAM * (1 - LAM) * term


def problem(make, means, shape=(2, 6, 6)):
    torch.manual_seed(0)
    model = make().double()
    with torch.no_grad():
        for own in model.parameters():
            if own.dim() == 1 or own.std() == 0:  # norms start at the values that hide mistakes
                own += 0.2 * torch.randn_like(own)
    x, mean_x = torch.randn(5, *shape).double(), torch.randn(means, *shape).double()
    mean_y = torch.randn(means, CLASSES).double().softmax(1)
    return model, (x, torch.randint(CLASSES, (5,)), mean_x, mean_y)


def value_and_gradient(model, loss_of):
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    parts = [own.grad.flatten() for own in model.parameters() if own.requires_grad]
    return torch.cat([loss.detach()[None], *parts])


def on_path(net, x, y, mean_x, mean_y, expand):
    task = Classification(CLASSES)
    targets = mixed_targets(task, F.one_hot(y, CLASSES).double(), mean_x, mean_y, LAM)
    return EXPANSIONS[expand](net, x, mean_x, targets, LAM, task)


def assert_matches(model, batch, expand, carry, carried):
    twin, net = copy.deepcopy(model), Lineariser(MixPoint(model), carry)
    found = value_and_gradient(model, lambda: on_path(net, *batch, expand))
    wanted = value_and_gradient(twin, lambda: reference_loss(twin, *batch, expand))
    assert net.carry == carried
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9)
    return net


@pytest.mark.parametrize("means", [1, 5])
@pytest.mark.parametrize("expand", ["logits", "loss"])
@pytest.mark.parametrize("carry", [True, False], ids=["fast first", "general"])
@pytest.mark.parametrize("name", NETWORKS)
def test_weight_gradients_match_the_reference(name, carry, expand, means):
    model, batch = problem(NETWORKS[name], means)
    net = assert_matches(model, batch, expand, carry, carried=carry and name in CARRIED)
    if expand == "logits":
        assert net.piecewise == (carry and name in PIECEWISE)


@pytest.mark.parametrize("name", ["mlp", "cnn", "lenet5", "lenet-small"])
def test_built_in_models_take_the_fast_path(name):
    model, batch = problem(lambda: resolve_factory(name)((1, 12, 12), CLASSES), 1, (1, 12, 12))
    assert assert_matches(model, batch, "logits", carry=True, carried=True).piecewise


def test_torchvision_blocks_take_the_fast_path():
    from torchvision.models.resnet import BasicBlock
    from torchvision.ops import SqueezeExcitation

    def make():
        return around(BasicBlock(4, 4), SqueezeExcitation(4, 2, scale_activation=nn.Hardsigmoid))

    assert_matches(*problem(make, 5), "logits", carry=True, carried=True)


@pytest.mark.parametrize("name", ["vgg", "torchvision:resnet18"])
def test_large_models_take_the_fast_path(name):
    net = Lineariser(MixPoint(resolve_factory(name)((3, 8, 8), CLASSES)))
    line = net.linearise(torch.randn(2, 3, 8, 8), 0.9, torch.randn(2, 3, 8, 8))
    assert net.carry
    assert line.tangent.shape == (2, CLASSES)


@pytest.mark.parametrize("expand", ["logits", "loss"])
@pytest.mark.parametrize("name", ["batch norm", "instance norm", "branching"])
def test_running_statistics_move_once_a_step(name, expand):
    model, batch = problem(NETWORKS[name], 5)
    twin = copy.deepcopy(model)
    fedmix_loss(model, *batch, LAM, expand).backward()
    twin((1 - LAM) * batch[0])
    assert model[1].running_mean.abs().sum() > 0
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


def test_a_hook_runs_once_and_sees_a_real_tensor():
    model, batch = problem(NETWORKS["smooth"], 1)
    seen = []
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(type(output)))
    fedmix_loss(model, *batch, LAM).backward()
    assert seen == [torch.Tensor]


@pytest.mark.parametrize("name", ["masked attention", "two-way lstm", "gru"])
def test_the_general_path_avoids_float32_kernels_without_a_second_derivative(name):
    model, batch = problem(NETWORKS[name], 1)
    wanted = value_and_gradient(model, lambda: fedmix_loss(model, *batch, LAM))
    x, y, mean_x, mean_y = batch
    narrow = x.float(), y, mean_x.float(), mean_y.float()
    found = value_and_gradient(model.float(), lambda: fedmix_loss(model, *narrow, LAM))
    torch.testing.assert_close(found, wanted.float(), rtol=1e-3, atol=1e-5)


def test_cudnn_is_off_only_while_a_recurrent_model_is_differentiated():
    model, batch = problem(NETWORKS["gru"], 1)
    seen = []
    model.layer.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    fedmix_loss(model, *batch, LAM)
    assert seen == [False]
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("expand", ["logits", "loss"])
def test_text_is_mixed_at_the_embedding_and_trains_it_from_both_sides(expand):
    torch.manual_seed(0)
    model = resolve_factory("lstm")((4,), CLASSES).double()
    x, foreign = torch.randint(CLASSES, (2, 5, 4))
    y = torch.randint(CLASSES, (5,))
    mean_x, mean_y = make_means(foreign[:4], y[:4], CLASSES, num_symbols=CLASSES)

    def reference():
        embedded, mean = model.embedding(x), model.embedding(foreign[:4]).mean(0, keepdim=True)
        return reference_loss(model[1:], embedded, y, mean, mean_y.double(), expand)

    found = value_and_gradient(
        model, lambda: fedmix_loss(model, x, y, mean_x, mean_y.double(), LAM, expand)
    )
    torch.testing.assert_close(found, value_and_gradient(model, reference), rtol=1e-9, atol=1e-9)
