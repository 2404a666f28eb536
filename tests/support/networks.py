"""Small models of every kind that the derivative term must be right for. All take (2, 6, 6)."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CLASSES = 3


class Custom(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs=2):
    return nn.Conv2d(inputs, 4, 3, padding=1)


def around(*middle):
    """A convolution, then `middle`, then a smooth head."""
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Tanh(), nn.Linear(16, CLASSES)
    return nn.Sequential(conv(), *middle, *head)


def applying(forward, **layers):
    return around(Custom(forward, **layers))


def functional_cnn(m, x):
    x = F.max_pool2d(F.relu(m.conv(x)), 2)
    return F.log_softmax(m.head(x.view(x.size(0), -1)), dim=1)


def residual(m, x):
    out = m.norm(m.conv(x))
    out += x
    return out.relu_()


def gated(m, x):
    a, b = x.chunk(2, dim=1)
    return torch.cat([a * torch.sigmoid(b), (1 - b) / 2 - a.mean((2, 3), keepdim=True)], 1)


def own_attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    weights = (m.query(tokens) @ tokens.transpose(1, 2) * 0.5).softmax(-1)
    return (weights @ tokens).permute(0, 2, 1).reshape(x.shape)


def on_rows(layer, read=lambda out: out):
    return Custom(
        lambda m, x: m.head(read(m.layer(x.reshape(len(x), 9, 8)))[:, -1]),
        layer=layer,
        head=nn.Linear(8, CLASSES),
    )


def last_states(m, x):
    _, (hidden, cell) = m.lstm(x.reshape(len(x), 9, 8).transpose(0, 1))
    return m.head(hidden[-1] + cell[0])


def written_through_a_view(m, x):
    x = x * 2
    x[:, :2].relu_()
    return x


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def hooked():
    model = around(nn.ReLU())
    model[0].register_forward_hook(lambda layer, inputs, output: output.sin())
    return model


def partly_frozen():
    model = around(nn.GELU(), conv(4))
    model[0].requires_grad_(False)
    return model


def transformer():
    return on_rows(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True))


def masked_attention(m, x):
    tokens, later = x.flatten(2), torch.ones(4, 4, dtype=torch.bool).triu(1)
    return m.attend(tokens, tokens, tokens, attn_mask=later, need_weights=False)[0].view(x.shape)


def attention_weights(m, x):
    tokens = x.flatten(2).transpose(0, 1)
    out, weights = m.attend(tokens, tokens, tokens)
    return (weights @ out.transpose(0, 1)).reshape(x.shape)


def affine_medley(m, x):
    y = m.conv(F.leaky_relu(x, 0.2, inplace=True))
    y += x
    y = torch.cat([1 - y[:, :2] * m.gain, (y[:, 2:].relu() + 0.5) / 3 - x[:, :2]], dim=1)
    return F.pad(2 * y @ m.mix, [1, 1, 0, 0], value=0.5)


def piecewise(*middle):
    return nn.Sequential(*(layer for layer in around(*middle) if not isinstance(layer, nn.Tanh)))


ACTIVATIONS = (nn.SiLU, nn.ELU, nn.SELU, nn.Mish, nn.Softplus, nn.PReLU, nn.LeakyReLU, nn.ReLU6)

# The tangent pass covers these.
CARRIED = {
    "smooth": lambda: around(nn.Tanh()),
    "relu, pool": lambda: around(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
    "pool, relu": lambda: around(nn.MaxPool2d(2), nn.ReLU(), conv(4), nn.MaxPool2d(2, 1)),
    "linear, pool": lambda: around(nn.Linear(6, 8), nn.MaxPool2d(2)),
    "wide mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 920), nn.ReLU(), nn.Linear(920, CLASSES)
    ),
    "functional": lambda: Custom(functional_cnn, conv=conv(), head=nn.Linear(36, CLASSES)),
    "conv1d": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(2, 3, 5), nn.ReLU(), nn.MaxPool1d(32), nn.Flatten()
    ),
    "padding": lambda: around(
        nn.ConstantPad2d(1, 0.5), nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect")
    ),
    "activations": lambda: around(*(kind() for kind in ACTIVATIONS), nn.Hardswish(inplace=True)),
    "hardsigmoid": lambda: around(nn.Hardsigmoid(), conv(4), nn.Hardsigmoid(inplace=True)),
    "dropout": lambda: around(nn.Dropout2d(0.3), nn.Dropout(0.3)),
    "batch norm": lambda: around(nn.BatchNorm2d(4), nn.ReLU()),
    "bare batch norm": lambda: around(nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
    "frozen batch norm": lambda: around(nn.BatchNorm2d(4).eval()),
    "batch norm 1d": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, CLASSES)
    ),
    "layer norm": lambda: around(nn.LayerNorm([4, 6, 6])),
    "group norm": lambda: around(nn.GroupNorm(2, 4)),
    "instance norm": lambda: around(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
    "residual": lambda: applying(residual, conv=conv(4), norm=nn.BatchNorm2d(4)),
    "gated": lambda: applying(gated),
    "own attention": lambda: applying(own_attention, query=nn.Linear(4, 4)),
    "lstm": lambda: on_rows(nn.LSTM(8, 8, 2, batch_first=True), lambda out: out[0]),
    "lstm states": lambda: Custom(
        last_states, lstm=nn.LSTM(8, 4, 2, bias=False), head=nn.Linear(4, CLASSES)
    ),
    "partly frozen": partly_frozen,
    "transformer": transformer,
    "attention weights": lambda: applying(attention_weights, attend=nn.MultiheadAttention(36, 3)),
    "fused attention": lambda: applying(lambda m, x: F.scaled_dot_product_attention(x, x / 2, x)),
    "log-softmax, then more": lambda: nn.Sequential(piecewise(), nn.LogSoftmax(1), nn.Linear(3, 3)),
    "squared": lambda: piecewise(Custom(lambda m, x: x * x)),
}

# For these, it also needs only value plus tangent differentiated.
PIECEWISE = {
    **{name: CARRIED[name] for name in ("wide mlp", "functional", "conv1d")},
    "piecewise pooling": lambda: piecewise(
        nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.Dropout(0.3), conv(4)
    ),
    "piecewise arithmetic": lambda: piecewise(
        Custom(
            affine_medley,
            conv=conv(4),
            gain=nn.Parameter(torch.randn(6)),
            mix=nn.Parameter(torch.randn(6, 6)),
        )
    ),
}
CARRIED |= PIECEWISE

# These need the general path.
DIFFERENTIATED = {
    "branching": lambda: around(
        nn.BatchNorm2d(4), nn.Dropout2d(0.3), Custom(lambda m, x: x.sin() if x.max() > 0 else x)
    ),
    "hooked": hooked,
    "masked attention": lambda: applying(
        masked_attention, attend=nn.MultiheadAttention(36, 3, batch_first=True)
    ),
    "gru": lambda: on_rows(nn.GRU(8, 8, batch_first=True), lambda out: out[0]),
    "two-way lstm": lambda: on_rows(
        nn.LSTM(8, 4, batch_first=True, bidirectional=True), lambda out: out[0]
    ),
    "written through a view": lambda: applying(written_through_a_view),
    "own function": lambda: applying(lambda m, x: Cube.apply(x)),
    "checkpointed": lambda: applying(
        lambda m, x: checkpoint(m.inner, x.relu(), use_reentrant=False), inner=conv(4)
    ),
    "computed weights": lambda: applying(lambda m, x: F.linear(x, x.mean((0, 1)))),
}
