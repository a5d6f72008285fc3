"""The composed twin of the fused recurrent ops, which gives them their higher derivatives."""

from typing import Any

import numpy as np

from tape.core import Tape, Tensor
from tape.core.watching import composite
from tape.kernels import Array, recurrent
from tape.ops.activations import relu, sigmoid, tanh
from tape.ops.arithmetic import add, mul, sub
from tape.ops.indexing import lookup
from tape.ops.products import linear
from tape.ops.selection import where
from tape.ops.shape import reshape, split, stack


@composite
def layer(
    g: Tape, kind: int, source: Tensor, ids: Array | None, steps: tuple[int, ...],
    weights: tuple[Any, ...], states: list[Any], valid: Array | None, reverse: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """y and the last state, from the checked arguments of `recurrent.py`."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    T, B, H = steps[0], steps[1] if len(steps) == 2 else 1, weight_hh.shape[1]
    x = reshape(g, source if ids is None else lookup(g, source, ids), (T * B, source.shape[-1]))
    if valid is not None:
        x = where(g, valid.reshape(-1, 1), x, 0)
    inputs = split(g, linear(g, x, weight_ih, bias_ih), T, axis=0)
    zeros = np.zeros((B, H), source.dtype)
    state = [reshape(g, zeros if one is None else one, (B, H)) for one in states]
    outputs = []
    for t in reversed(range(T)) if reverse else range(T):
        new = step(g, kind, inputs[t], linear(g, state[0], weight_hh, bias_hh), *state)
        if valid is not None:
            new = [where(g, valid[t, :, None], *pair) for pair in zip(new, state, strict=True)]
        state = new
        outputs.append(state[0])
    y = stack(g, outputs[::-1] if reverse else outputs)
    y = y if valid is None else where(g, valid[..., None], y, 0)
    return reshape(g, y, (*steps, H)), *[reshape(g, last, (*steps[1:], H)) for last in state]


def step(g: Tape, kind: int, a: Tensor, b: Tensor, h: Tensor, c: Any = None) -> list[Tensor]:
    """The next state, from the products a of the input and b of the state."""
    if kind == recurrent.GRU:
        (ar, az, an), (br, bz, bn) = split(g, a, 3), split(g, b, 3)
        n = tanh(g, add(g, an, mul(g, sigmoid(g, add(g, ar, br)), bn)))
        return [add(g, n, mul(g, sigmoid(g, add(g, az, bz)), sub(g, h, n)))]
    if kind == recurrent.LSTM:
        i, f, u, o = split(g, add(g, a, b), 4)
        c = add(g, mul(g, sigmoid(g, f), c), mul(g, sigmoid(g, i), tanh(g, u)))
        return [mul(g, sigmoid(g, o), tanh(g, c)), c]
    return [(tanh if kind == recurrent.TANH else relu)(g, add(g, a, b))]
