"""Each layer's second derivatives, by its input and all its weights at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import nn
from tests.nn.comparing import flatten, random

STEP, BUILD = 1e-6, {"rng": 0, "dtype": np.float64}
STACKED = {"num_layers": 2, "bidirectional": True}
SEQUENCE = 3, 2, 2

IN_TORCH = [
    ("Linear", (2, 3), {}),
    ("LayerNorm", ((2, 2),), {}),
    ("RMSNorm", ((2, 2), 0.1), {}),
    *[(name, (2, 3), STACKED) for name in ("RNN", "GRU", "LSTM")],
    *[(name, (2, 3), {}) for name in ("RNNCell", "GRUCell", "LSTMCell")],
]
LAYERS = [
    *IN_TORCH,
    ("Embedding", (3, 2), {}),
    ("Embedding", (3, 2), {"sparse": True}),
    ("ElementwiseMultiplication", (2, "tanh"), {}),
    ("Conv1d", (2, 3, 2), {"padding": "causal"}),
    ("LSTM", (2, 3), {**STACKED, "dropout": 0.3}),
    ("MinGRU", (2, 3), STACKED),
    ("MultiheadAttention", (2, 1), {}),
    ("LayerNormLSTMCell", (2, 3), {"eps": 0.1}),
    ("SLSTMCell", (2, 3), {}),
    ("MultiheadAttention", (2, 1), {"dropout": 0.3}),
    ("CRF", (2,), {}),
    ("GRUCell", (2, 3), {"reset_after": False}),
    ("NestedLSTMCell", (2, 3), {"multiplicative": True}),
    *[(name + "Cell", (2, 3), {}) for name in ("MultiplicativeLSTM", "DeltaRNN", "IndRNN")],
]


def point(layer):
    """The weights and an input by name, and a direction for each."""
    xs = {**layer.state_dict(), "x": random(SEQUENCE)}
    return xs, {name: random(x.shape, seed=2 + i) for i, (name, x) in enumerate(xs.items())}


def curved(layer, call):
    def loss(g, xs):
        weights = {name: x for name, x in xs.items() if name != "x"}
        ys = flatten(call(g, layer.with_parameters(weights), xs["x"]))
        return g.sum(g.stack([g.sum(g.sin(y)) for y in ys]))

    return loss


def over_a_sequence(g, layer, x):
    if isinstance(layer, nn.Embedding):
        return g.mul(layer(g, [[0, 2], [2, 2], [1, 0]]), x)
    if isinstance(layer, nn.CRF):
        return layer(g, x, [[0, 1], [1, 1], [0, -1]], lengths=[3, 2])
    if type(layer).__name__.endswith("Cell"):
        layer = nn.Recurrent(layer)
    if isinstance(
        layer, nn.Recurrent | nn.RNN | nn.GRU | nn.LSTM | nn.MinGRU | nn.MultiheadAttention
    ):
        return layer(g, x, lengths=[3, 2])
    return layer(g, x)


def test_every_layer_is_listed():
    layers = {name for name in nn.__all__ if hasattr(getattr(nn, name), "forward")}
    assert layers - {name for name, _, _ in LAYERS} <= {"Recurrent", "Sequential"}


@pytest.mark.parametrize(("name", "sizes", "options"), LAYERS, ids=str)
def test_hessian_vector_products_match_finite_differences(name, sizes, options):
    layer = getattr(nn, name)(*sizes, **options, **BUILD)
    (xs, vs), loss = point(layer), curved(layer, over_a_sequence)

    def transformed(transform):
        return transform(loss, training=True, rng=np.random.default_rng(0))

    up, down = (transformed(tape.grad)({n: xs[n] + t * vs[n] for n in xs}) for t in (STEP, -STEP))
    for key, found in transformed(tape.hvp)(xs, vs).items():
        assert found.any()
        assert_allclose(found, (up[key] - down[key]) / (2 * STEP), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "sizes", "options"), LAYERS, ids=str)
def test_a_batch_of_models_has_the_gradients_of_a_loop(name, sizes, options):
    layer = getattr(nn, name)(*sizes, **options, **BUILD)
    (xs, vs), slope = point(layer), tape.grad(curved(layer, over_a_sequence))
    found = tape.vmap(slope)({key: np.stack([xs[key], vs[key]]) for key in xs})
    for i, one in enumerate([xs, vs]):
        for key, expected in slope(one).items():
            assert_allclose(found[key][i], expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("name", "sizes", "options"), IN_TORCH, ids=str)
def test_hessian_vector_products_match_pytorch(name, sizes, options):
    torch = pytest.importorskip("torch")
    layer = getattr(nn, name)(*sizes, **options, **BUILD)
    peer = getattr(torch.nn, name)(*sizes, **options).double()
    (xs, vs), steps = point(layer), 0 if name.endswith("Cell") else slice(None)

    def call(g, layer, x):
        y = layer(g, g.index(x, steps))
        return y[1] if name.endswith("Cell") else y  # PyTorch's cells return the state alone

    def theirs(*tensors):
        weights = dict(zip(xs, tensors, strict=True))
        x = weights.pop("x")[steps]
        return sum(y.sin().sum() for y in flatten(torch.func.functional_call(peer, weights, x)))

    _, expected = torch.autograd.functional.vhp(
        theirs, *[tuple(map(torch.tensor, arrays.values())) for arrays in (xs, vs)]
    )
    for key, found in tape.hvp(curved(layer, call))(xs, vs).items():
        assert_allclose(found, expected[list(xs).index(key)].numpy(), rtol=1e-8, atol=1e-10)
