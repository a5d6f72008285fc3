"""Seeded random programs on dynamic axes. A model gives what the tape gives, or both raise."""

import functools
import random

import numpy as np
import pytest

from tape import nn, tracing
from tests.onnx_export.models import assert_same, exported, floats, on_the_tape

GRU, CELL = nn.GRU(2, 2, bidirectional=True, rng=0), nn.Recurrent(nn.LSTMCell(2, 2, rng=0), True)
CONVOLUTION = nn.Conv1d(2, 2, 3, stride=2, padding="same", rng=0)
REDUCING, ALONG = ["mean", "max", "var", "logsumexp"], ["cumsum", "softmax", "sort", "cumprod"]
MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def bound(n, choice):
    return [None, None, 0, 1, 2, -1, -2, -4, n // 2, n - 2, -n, 3 - n, n + 1, n % 3][choice % 14]


def sliced(g, x, y, a, b):
    n, step = y.shape[b % 2], [1, 1, 2, -1, -2][a // 28 % 5]
    part = slice(bound(n, a // 2), bound(n, b // 2), step)
    return x[:, part] if a % 2 else x[part]


def picked(g, x, y, a, b):
    rows = (tracing.arange(y.shape[0]) * a - b) % x.shape[0]
    return x[rows] if a % 2 else x[rows[:, None], tracing.arange(x.shape[1])[::-1]]


def attended(g, x, y, a, b):
    keys = g.mean(y, 1, keepdims=True)
    return g.dot_product_attention(x, keys, keys, causal=True, offset=y.shape[0] - x.shape[0])


def broadcast(g, x, y, a, b):
    return x * y


def branch(g, x, y, a, b):
    return x if x.shape[a % 2] > b % 5 else -x


# Each makes a tensor of shape (any, any, 2) from two such, and two whole numbers.
STEPS = [
    sliced, sliced, sliced, picked, attended, broadcast, branch,
    lambda g, x, y, a, b: g.tanh(x) + g.sum(y, (0, 1)) / (1 + y.size),
    lambda g, x, y, a, b: x - getattr(g, REDUCING[b % 4])(x, a % 2, True),
    lambda g, x, y, a, b: getattr(g, ALONG[b % 4])(g.sin(x), a % 2),
    lambda g, x, y, a, b: g.swapaxes(x, 0, 1),
    lambda g, x, y, a, b: g.concat([x, g.flip(x, a % 2)[1:]], 0),
    lambda g, x, y, a, b: g.concat([x.reshape(-1, 1, 2), y.reshape(-1, 1, 2)], 0),
    lambda g, x, y, a, b: x.reshape([1, 2, x.shape[1]][a % 3], -1, 2),
    lambda g, x, y, a, b: g.pad(x, [(a % 3, b % 3), (0, 1), (0, 0)], mode=MODES[b // 3 % 5]),
    lambda g, x, y, a, b: g.roll(x, a % 7 - 3, b % 2),
    lambda g, x, y, a, b: g.put(x, np.s_[a % 3 :: 2], b % 5),
    lambda g, x, y, a, b: g.einsum("tbh,sch->tsh", g.sin(x), g.sin(y)),
    lambda g, x, y, a, b: g.linear_scan(0.5, x),
    lambda g, x, y, a, b: g.where(x.shape[0] % 2 == y.shape[1] % 2, x, x / (1 + x.shape[1])),
    lambda g, x, y, a, b: GRU(g, x)[0][..., 1:3],
    lambda g, x, y, a, b: CELL(g, x)[0],
    lambda g, x, y, a, b: CONVOLUTION(g, x),
]  # fmt: skip


def program(steps, g, *inputs):
    values = list(g.operands(*inputs))
    for step, first, second, a, b in steps:
        values.append(step(g, values[-1 - first % 2], values[second % len(values)], a, b))
    return values[-2:]


def inputs(T, B, S):
    return floats(T, B, 2), floats(S, B, 2, seed=1)


def outcome(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), *[rng.randrange(999) for _ in range(4)]) for _ in range(4)]
    fn, example = functools.partial(program, steps), [rng.randint(1, 4) for _ in range(3)]
    try:
        on_the_tape(fn, inputs(*example))
    except (ValueError, IndexError, ZeroDivisionError):
        return "invalid"
    try:
        model = exported(fn, inputs(*example), "TB. SB.")
    except ValueError as error:
        assert f"{__file__}, line" in str(error)
        assert {step for step, *_ in steps} & {broadcast, branch}
        return "refused"
    for sizes in example, (1, 1, 1), *[[rng.randint(1, 7) for _ in range(3)] for _ in range(8)]:
        try:
            expected = on_the_tape(fn, inputs(*sizes))
        except (ValueError, IndexError, ZeroDivisionError):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                model(*inputs(*sizes))
        else:
            assert_same(model(*inputs(*sizes)), expected, 1e-4)
    return "followed"


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_random_programs(first):
    outcomes = [outcome(seed) for seed in range(first, first + 20)]
    assert outcomes.count("followed") >= 8
