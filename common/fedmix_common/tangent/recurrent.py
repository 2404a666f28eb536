"""How a tangent crosses an LSTM. It is spelt out, so it needs no derivative of cuDNN's kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmix_common.tangent.dual import Dual, Function, NoRule, rule
from fedmix_common.tangent.layers import sigmoid, tanh


@rule(torch.lstm)
def _lstm(
    _: Function,
    x: Dual,
    start: tuple[Tensor, Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Dual, Dual, Dual]:
    each = 4 if has_biases else 2
    if len(weights) != each * layers or any(isinstance(state, Dual) for state in start):
        raise NoRule("an LSTM with two directions, a projection or a computed first state")
    pair = torch.stack([x.value, x.tangent])
    pair = pair.permute(2, 0, 1, 3) if batch_first else pair.transpose(0, 1)
    last_hidden, last_cell = [], []
    for layer in range(layers):
        if layer and training and dropout:
            pair = pair * F.dropout(torch.ones_like(pair[:, :1]), dropout)
        own = weights[each * layer : each * (layer + 1)]
        pair, cell = _layer(pair, start[0][layer], start[1][layer], *own)
        last_hidden.append(pair[-1])
        last_cell.append(cell)
    pair = pair.permute(1, 2, 0, 3) if batch_first else pair.transpose(0, 1)
    return Dual(*pair), Dual(*torch.stack(last_hidden, 1)), Dual(*torch.stack(last_cell, 1))


def _layer(
    inputs: Tensor, hidden: Tensor, cell: Tensor, w_in: Tensor, w_hidden: Tensor, *biases: Tensor
) -> tuple[Tensor, Tensor]:
    """Sequences are (time, value or tangent, batch, width), so that one product serves both."""
    driven = F.linear(inputs, w_in)
    w_hidden = w_hidden.to(driven.dtype)  # under autocast: once, not at each position
    if biases:
        bias = biases[0] + biases[1]
        driven = driven + torch.stack([bias, torch.zeros_like(bias)])[:, None]
    state, d_cell = torch.stack([hidden, torch.zeros_like(hidden)]), torch.zeros_like(cell)
    states = []
    for drive in driven.unbind():
        gates, d_gates = (drive + F.linear(state, w_hidden)).unbind()
        enter, keep, new, show = gates.chunk(4, 1)
        d_enter, d_keep, d_new, d_show = d_gates.chunk(4, 1)
        enter, d_enter = sigmoid(enter, d_enter)
        keep, d_keep = sigmoid(keep, d_keep)
        show, d_show = sigmoid(show, d_show)
        new, d_new = tanh(new, d_new)
        d_cell = d_keep * cell + keep * d_cell + d_enter * new + enter * d_new
        cell = keep * cell + enter * new
        out, d_out = tanh(cell, d_cell)
        state = torch.stack([show * out, d_show * out + show * d_out])
        states.append(state)
    return torch.stack(states), torch.stack([cell, d_cell])
