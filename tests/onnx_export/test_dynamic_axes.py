"""Layers, losses and users' code with dynamic axes, run at other sizes than the examples'."""

import functools
import inspect
import math
import sys

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn
from tests.losses.table import CASES as LOSSES
from tests.onnx_export.models import (
    CELLS,
    assert_same,
    built,
    count,
    exported,
    floats,
    follows,
    on_the_tape,
    onnx,
)


def features(T, B):
    return (floats(T, B, 4),)


def ids(T, B):
    return (np.random.default_rng(T).integers(7, size=(T, B)),)


def lengths(T, B):
    """The first example is whole, and the third is empty."""
    return np.array([T, (T + 1) // 2, 0, 1])[:B]


def padded(T, B):
    real = np.arange(T)[:, None] < lengths(T, B)
    return np.where(real[..., None], floats(T, B, 4), np.nan), lengths(T, B)


# Layers


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "MinGRU"])
def test_a_stack_of_fused_layers(name, dtype):
    layer = built(name, num_layers=2, bidirectional=True, dtype=dtype)

    def with_a_state(T, B):
        x, n = padded(T, B)
        return x, layer(Graph(record=False), floats(2, B, 4))[1], n

    model = follows(layer, features, "TB.", example=(1, 1))
    assert count(model, name if name != "MinGRU" and dtype is np.float32 else "Scan") == 4
    follows(layer, with_a_state, "TB. .B. .B. B" if name == "LSTM" else "TB. .B. B")
    follows(layer, lambda T, B: [floats(T, 4)], "T.")


def test_a_fused_layer_on_ids_with_the_batch_first():
    layer, embedding = built("LSTM", batch_first=True), built("Embedding", padding_idx=0)

    def fn(g, ids, lengths):
        return layer(g, ids, None, lengths, table=embedding.weight)

    follows(fn, lambda T, B: (ids(T, B)[0].T, lengths(T, B)), "BT B")


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_over_a_sequence_is_one_scan(name):
    cell = built(name)
    follows(cell, lambda T, B: [floats(B, 4)], "B.")
    model = follows(nn.Recurrent(tape.compile(cell)), features, "TB.", example=(2, 2))
    assert count(model, "Scan") == 1
    assert {x.name for x in model.graph.initializer} == {
        f"cell.{x}" for x in cell.named_parameters()
    }

    def with_a_state(T, B):
        x, n = padded(T, B)
        return x, cell(Graph(record=False), floats(B, 4))[1], n

    parts = len(tape.trees.flatten(with_a_state(1, 1)[1])[0])
    follows(nn.Recurrent(cell, reverse=True), with_a_state, f"TB. {'B. ' * parts}B")


def test_a_scan_does_not_grow_with_a_fixed_length():
    layer, sizes = nn.Recurrent(built("GRUCell")), set()
    for T in 10, 50:
        model = follows(layer, features, "...", example=(T, 2), sizes=[(T, 2)])
        sizes.add((count(model, "Scan"), len(model.graph.node) // 10))
    assert len(sizes) == 1


def test_a_decoder_that_attends_to_a_memory_of_any_length():
    embedding, cell, attention = (
        built("Embedding"),
        nn.GRUCell(8, 4, rng=0),
        built("MultiheadAttention"),
    )

    def step(g, token, h, memory, counts):
        x = embedding(g, token)
        context, _ = attention(g, g.expand_dims(x if h is None else h, 0), memory, lengths=counts)
        return cell(g, g.concat([x, context[0]]), h)

    decoder = nn.Recurrent(tape.compile(step))

    def fn(g, tokens, memory, lengths):
        return decoder(g, tokens, memory=memory, counts=lengths)

    model = follows(fn, lambda T, B: (*ids(T, B), *padded(9 - T, B)), "TB SB. B")
    assert "in_proj_weight" in {x.name for x in model.graph.initializer}


def test_a_cell_on_ids_with_the_batch_first():
    embedding, cell = built("Embedding"), built("LSTMCell")
    layer = nn.Recurrent(lambda g, x, h: cell(g, embedding(g, x), h), True, batch_first=True)

    def inputs(T, B):
        return (
            np.where(np.arange(T) < lengths(T, B)[:, None], ids(B, T)[0], -1),
            None,
            lengths(T, B),
        )

    follows(layer, inputs, "BT B")


def test_a_state_may_hold_ids_and_numbers():
    table = Tensor(floats(4, 4))

    def greedy(g, x, state):
        y = x + g.lookup(table, state["token"]) / state["step"]
        return y, {"token": g.data_of(y).argmax(-1), "step": state["step"] + 1, "unused": None}

    def fn(g, x):
        start = {"token": np.full(x.shape[1], 0, like=x), "step": 1, "unused": None}
        return nn.Recurrent(greedy)(g, x, start)

    follows(fn, features, "TB.")


def test_a_loop_inside_a_loop():
    inner, outer = nn.Recurrent(built("RNNCell")), nn.GRUCell(6, 3, rng=0)
    layer = nn.Recurrent(lambda g, x, h, words: outer(g, inner(g, g.mul(words, x))[1], h))
    follows(
        lambda g, x, words: layer(g, x, words=words),
        lambda T, B: (floats(T, B, 4), floats(B + 1, B, 4)),
        "TB. SB.",
    )


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention(batch_first):
    layer = built("MultiheadAttention", batch_first=batch_first)

    def fn(g, x, n):
        x = g.swapaxes(x, 0, 1) if batch_first else x
        return layer(g, x, lengths=n, causal=True, need_weights=True), layer(g, x, lengths=n)

    follows(fn, padded, "TB. B", example=(2, 2))


def test_attention_to_other_keys_with_a_mask_and_a_bias():
    layer = built("MultiheadAttention")

    def inputs(T, B):
        S = 9 - T
        return floats(T, B, 4), *padded(S, B), floats(T, S) > -1, floats(B, 1, T, S)

    def fn(g, x, keys, n, mask, bias):
        return layer(g, x, keys, lengths=n, mask=mask, bias=bias, need_weights=True)

    follows(fn, inputs, "TB. SB. B TS B.TS")


def test_attention_with_a_cache_that_starts_empty():
    layer = built("MultiheadAttention")

    def fn(g, x, cache):
        return layer(g, x, causal=True, cache=cache)

    x, cache = floats(7, 3, 4), [floats(0, 3, 2, 2)] * 2
    model, ys = exported(fn, (x[:2], cache), "TB. SB.. SB.."), []
    for steps in np.split(x, [4, 5]):
        y, *cache = model(steps, cache)
        ys.append(y)
    assert_same([np.concatenate(ys)], on_the_tape(functools.partial(layer, causal=True), [x])[:1])


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "RMSNorm", "Conv1d"])
def test_other_layers(name):
    layer = built(name, **{"padding": "same", "stride": 2} if name == "Conv1d" else {})
    follows(nn.Sequential(layer, lambda g, x: g.relu(x)), features, "TB.")


def test_a_deep_stack_of_strided_convolutions():
    layers = [nn.Conv1d(4, 4, 3, stride=2, padding=p, rng=0) for p in ["same", 1, "causal"] * 2]
    follows(nn.Sequential(*layers), features, "TB.", (70, 2), [(1, 1), (64, 2), (129, 1)])


def test_a_crf():
    crf = built("CRF")

    def fn(g, x, n, tags):
        return crf(g, x, tags, n), crf.marginals(g, x, n)

    follows(fn, lambda T, B: (*padded(T, B), ids(T, B)[0] % 4), "TB. B TB")
    follows(crf.marginals, features, "TB.")


# Losses


@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_every_loss(case):
    def inputs(T, B):
        a, y = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in case.draw((T, B, 4)))
        return a, y, np.float32(np.arange(T)[:, None] < lengths(T, B))

    def fn(g, a, y, mask):
        masks, reductions = (None, mask), ("none", "mean", "batchmean")
        return [case(g, a, y, mask=one, reduction=how) for one in masks for how in reductions]

    follows(fn, inputs, "TB TB TB")


def test_ctc():
    def inputs(T, B):
        targets = 1 + ids(B, T // 2 + 1)[0] % 3
        return floats(T, B, 4), targets, lengths(T, B), lengths(T // 2 + 1, B)

    follows(functools.partial(losses.ctc, zero_infinity=True), inputs, "TB. BL B B")


# Users' code

POSITIONS = Tensor(floats(8, 4))


def checked(g, x):
    T = x.shape[0]
    if len(POSITIONS) < T:
        raise ValueError(f"{T} steps are too many")
    return x + POSITIONS[:T, None]


@tape.op
def decayed(g, x):
    (x,) = g.operands(x)
    weights = np.tril(np.ones((x.shape[0],) * 2, np.float32, like=x.data))
    return g.record("decayed", np.einsum("ts,sbh->tbh", weights, x.data), (x,), None)


def as_tensor(function):
    return lambda g, x: function(g, g.operands(x)[0])


FOLLOWING = {
    "last": lambda g, x: (x[-1], x[x.shape[0] - 1], x[x.shape[0] // 2], x[0, -1]),
    "differences": lambda g, x: (x[1:] - x[:-1], g.sum(x[2:], 0), x[::-1], x[-2::-2], x[-3:]),
    "halves": lambda g, x: (x[: x.shape[0] // 2], x[: x.shape[0] - 3], x[-x.shape[1] :]),
    "reshape": lambda g, x: g.reshape(x, (-1, 2)).reshape(x.shape[1], x.shape[0], -1),
    "statistics": lambda g, x: (x.mean(0), g.var(x, (0, 1)), g.std(x, 1), g.instance_norm(x, 0)),
    "arithmetic": lambda g, x: x * x.shape[0] ** -0.5 / math.prod(x.shape) + 7 % x.shape[1],
    "sizes": lambda g, x: (x.shape, x.size, x.shape[0] > 2, x.shape[0] / 2),
    "choice": lambda g, x: g.where(x.shape[0] > 2, x, -x)[: np.minimum(x.shape[0], 3)],
    "zeros": lambda g, x: g.concat([g.broadcast_to(np.float32(0), (1, *x.shape[1:])), x], 0),
    "sure": lambda g, x: x if x.shape[0] and x.shape[0] * x.shape[1] >= x.shape[1] else None,
    "fixed axis": lambda g, x: sum(one for one in x.T) * len(x.T),
    "type": lambda g, x: x if isinstance(x.shape[0], int) and x.shape[0] != "all" else -x,
    "positions": lambda g, x: x + POSITIONS[: x.shape[0], None],
    "check": checked,
    "op": decayed,
    "gradient": tape.grad(lambda g, x: g.tanh(x * POSITIONS[0] - x.mean(0)).sum()),
    "fixed ids": lambda g, x: (g.lookup(x[:, 0], 0), g.take_along_axis(x, [[[-1]]], 0)),
    "plain table": lambda g, x: g.index(np.ones((9, 2), np.float32), np.s_[: x.shape[0]]),
    "like a tensor": lambda g, x: np.arange(x.shape[0], like=g.data_of(x)),
    "fixed axis in NumPy": lambda g, x: (np.split(g.data_of(x), 2, 2), np.prod(g.data_of(x), 2)),
    "vmap": tape.vmap(lambda g, x: g.softmax(x, 0) @ POSITIONS.T, 1, 1),
    "checkpoint": tape.checkpoint(lambda g, x: x.mean(0)),
}  # fmt: skip


@pytest.mark.parametrize("example", [(5, 3), (1, 1), (4, 4)], ids=str)
@pytest.mark.parametrize("name", FOLLOWING)
def test_what_follows_the_sizes(name, example):
    follows(as_tensor(FOLLOWING[name]), features, "TB.", example)


def test_numpy_makes_arrays_of_any_size_like_an_input():
    def fn(g, ids):
        T, B = ids.shape
        steps = np.arange(T, like=ids), np.arange(T, 0, -2, like=ids), np.arange(3, T, like=ids)
        filled = (
            np.full((B, 2), 0.0, like=ids),
            np.ones(T, bool, like=ids),
            np.full((B,), T, like=ids),
        )
        moved = (
            np.triu(ids, 1),
            np.pad(ids, 1),
            np.take_along_axis(ids, ids % T, 0),
            np.stack([ids] * 2),
        )
        return g.lookup(POSITIONS, steps[0]), steps, filled, moved, np.diff(ids), np.zeros_like(ids)

    follows(fn, ids, "TB")


def counting(g, x):
    steps = []

    def cell(g, x, state):
        steps.append(1)
        return x * (len(steps) > 3), state

    return nn.Recurrent(cell)(g, x)


def writing(g, x):
    total = np.zeros_like(x[0])

    def cell(_, x, state):
        total[...] = total + 1
        return g.tanh(x), state

    return nn.Recurrent(cell)(g, x)[0] + total


def both(g, x):
    total, steps = np.zeros_like(x[0]), []

    def cell(g, x, state):
        total[...] += 1
        steps.append(1)
        return g.add(x, total), state

    return nn.Recurrent(cell)(g, x)


def growing(g, x):
    return nn.Recurrent(lambda g, x, h: (x, x if h is None else g.concat([h, x])))(g, x)


def hidden(g, x):
    try:
        return x * float(x.shape[0])
    except BaseException:
        return x


# Each has the function, the text of the line to blame, and what else the error says.
REFUSED = {
    "len": (lambda g, x: x / len(x), "len(x)", "value of `T`"),
    "range": (lambda g, x: [x[t] for t in range(x.shape[0])], "range", "value of `T`"),
    "iteration": (lambda g, x: sum(g.tanh(x)[0]), "sum(g.tanh", "value of `B`"),
    "arange": (lambda g, x: np.arange(x.shape[0]), "np.arange", "like="),
    "zeros": (lambda g, x: np.zeros((x.shape[1] * 2, 4)), "np.zeros", r"value of `2 \* B`"),
    "array": (lambda g, x: np.array(x.shape), "np.array", "value of `T`"),
    "plain slice": (lambda g, x: np.ones(9)[: x.shape[0]], "np.ones", "value of `T`"),
    "roll": (lambda g, x: np.roll(x, 1, 2), "np.roll", "value of"),
    "math": (lambda g, x: x / math.sqrt(x.shape[0]), "math.sqrt", "value of `T`"),
    "repetition": (lambda g, x: [1.0] * x.shape[1], "[1.0]", "value of `B`"),
    "key": (lambda g, x: x * {5: 2}.get(x.shape[0], 1), ".get", "hash"),
    "set": (lambda g, x: x if x.shape[0] in {1, 2} else -x, "in {1, 2}", "hash"),
    "text": (lambda g, x: x * len(str(x.shape)), "str(", "makes text"),
    "branch": (lambda g, x: x if x.shape[0] > 5 else -x, "> 5", "whether T <= 5.*T=6"),
    "rare": (lambda g, x: x if x.shape[0] != 7919 else -x, "7919", "T=7919"),
    "equal": (lambda g, x: x if x.shape[0] == x.shape[1] else -x, "==", "whether B != T"),
    "min": (lambda g, x: x[: min(x.shape[0], 9)], "min(", "np.minimum"),
    "squeeze": (lambda g, x: g.squeeze(x), "g.squeeze", "whether T != 1"),
    "fixed": (lambda g, x: g.vdot(x[:, 0, 0], np.ones(5)), "g.vdot", "no size but 5"),
    "broadcast": (lambda g, x: x + np.ones((3, 4)), "np.ones", "whether B == 3.*B=1"),
    "counting": (counting, "steps.append", "changes `steps`"),
    "writing": (writing, "+ total", "writes to an array"),
    "growing": (growing, "g.concat", "another form"),
    "hidden": (hidden, "float(", "value of `T`"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_follow_is_refused_with_its_line(name, tmp_path):
    fn, code, words = REFUSED[name]
    with pytest.raises(ValueError, match=words) as caught:
        exported(fn, features(5, 3), "TB.")
    line = int(str(caught.value).split(f"{__file__}, line ")[1].split(",")[0])
    assert code in inspect.getsource(sys.modules[__name__]).splitlines()[line - 1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fn", [counting, writing, both, growing])
def test_a_loop_that_is_no_scan_is_unrolled_if_its_length_is_fixed(fn):
    assert count(follows(fn, features, ".B.", sizes=[(5, 1), (5, 4)]), "Scan") == 0


@pytest.mark.parametrize("sizes", [(3, 3), (1, 3), (1, 1)])
def test_the_examples_hide_no_broadcast_of_two_axes(sizes):
    with pytest.raises(ValueError, match="Give axes of equal size one name"):
        exported(lambda g, a, b: g.add(a, b), [floats(n) for n in sizes], "A B")


def test_the_model_raises_at_the_sizes_that_the_function_refuses():
    def fn(g, x, n):
        return checked(g, x), g.var(x, 1, ddof=1), n

    model = exported(fn, padded(5, 3), "TB. B")
    assert_same(model(*padded(8, 2)), on_the_tape(fn, padded(8, 2)))
    wrong = {
        "B >= 2": padded(3, 1),
        r"x1.shape\[0\] == x0.shape\[1\]": (floats(3, 2, 4), lengths(3, 1)),
    }
    for need, inputs in wrong.items():
        with pytest.raises(Exception, match=f"the model needs {need}"):
            model(*inputs)
    with pytest.raises(Exception, match="the model needs T <= 8"):
        model(*padded(9, 2))
    with pytest.raises(Exception, match="the model needs T >= 1"):
        model(*padded(0, 2))


def test_a_branch_that_export_does_not_find_leaves_a_model_that_raises():
    def fn(g, x):
        return -x if 3 * x.shape[0] + 5 * x.shape[1] == 1000 + x.shape[0] * x.shape[1] // 99 else x

    T, B = next(
        (T, B)
        for T in range(100, 150)
        for B in range(150, 200)
        if 3 * T + 5 * B == 1000 + T * B // 99
    )
    model = exported(fn, features(5, 3), "TB.")
    assert_same(model(*features(T, B + 1)), features(T, B + 1))
    with pytest.raises(Exception, match="the model needs"):
        model(*features(T, B))


# The argument


def test_the_file_names_the_axes():
    def fn(g, ids, weights):
        return ids[1:], ids.reshape(-1), weights

    axes = {"ids": {0: "time", -1: "batch"}, "weights": [0], "rest": {0: "ignored"}}
    tape.onnx.export(
        fn, *ids(5, 3), floats(2, 4), "m.onnx", dynamic_axes=axes, output_names=["rest", "all", "w"]
    )
    graph = onnx.load("m.onnx").graph
    found = [
        [n.dim_param or n.dim_value for n in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    ]
    assert found[:2] == [["time", "batch"], ["weights_0", 4]]
    assert found[2:] == [["time - 1", "batch"], ["batch * time"], ["weights_0", 4]]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ([0], "must be a dict"),
        ({"y": [0]}, r"'y', which is none of the inputs \['x'\]"),
        ({"x": 0}, "dict of axes and their names"),
        ({"x": {3: "time"}}, "axis 3 is out of range"),
        ({"x": {"time": 0}}, "axis must be a whole number"),
        ({"x": {0: "a", -3: "b"}}, "twice"),
        ({"x": {0: None}}, "needs a name"),
        ({"x": {0: "n", 1: "n"}}, "must have one size, but has 5 in x, 3 in x"),
    ],
)
def test_wrong_axes(axes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tape.onnx.export(lambda g, x: x, *features(5, 3), path="m.onnx", dynamic_axes=axes)
