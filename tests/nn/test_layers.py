import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tests.nn.comparing import random


def test_elementwise_multiplication_by_hand():
    layer = nn.ElementwiseMultiplication(2, "relu")
    assert (layer.weight.data.tolist(), layer.bias.data.tolist()) == ([1, 1], [0, 0])
    layer.load_state_dict({"weight": [2, -1], "bias": [1, 3]})
    g, x = Graph(), Tensor([[1, 2], [3, 4]])
    y = layer(g, x)
    g.backward(y, [[1, 10], [100, 1000]])
    assert y.data.tolist() == [[3, 1], [7, 0]] and x.grad.tolist() == [[2, -10], [200, 0]]
    assert layer.weight.grad.tolist() == [301, 20] and layer.bias.grad.tolist() == [101, 10]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(3, 2, rng=0),
        nn.LayerNorm((2, 3)),
        nn.Conv1d(3, 2, 2, stride=2, dilation=2, padding="same", rng=0),
        nn.ElementwiseMultiplication(3, "softmax"),
        nn.ElementwiseMultiplication(3, lambda g, x: g.leaky_relu(x, 0.3)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_gradients_match_finite_differences(layer):
    tape.gradcheck(layer, Tensor(random((5, 2, 3))), params=layer.parameters())


@pytest.mark.parametrize("layer", [nn.ElementwiseMultiplication(3), nn.LayerNorm(3)])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (2, 4)])
def test_an_input_of_another_width_is_refused_even_if_it_would_broadcast(layer, shape):
    with pytest.raises(ValueError, match=r"x has shape .*must be \(\.\.\., 3\)"):
        layer(Graph(), np.ones(shape))


def test_layer_norm_computes_in_its_own_dtype():
    y = nn.LayerNorm(2, eps=0, dtype=np.float64)(Graph(), [1, 1 + 1e-10])
    np.testing.assert_allclose(y.data, [-1, 1], rtol=1e-5)


def test_a_causal_convolution_never_sees_the_future():
    layer, g, x = (
        nn.Conv1d(2, 3, 3, dilation=2, padding="causal", rng=0),
        Graph(),
        Tensor(np.ones((9, 2), "f")),
    )
    g.backward(g.sum(g.index(layer(g, x), 5)))
    assert np.flatnonzero(x.grad.any(1)).tolist() == [1, 3, 5]


@pytest.mark.parametrize("sparse", [False, True])
def test_the_padding_row_stays_zero_in_training(sparse):
    layer = nn.Embedding(4, 2, padding_idx=-1, sparse=sparse, rng=0)
    before, g = layer.state_dict()["weight"], Graph()
    g.backward(g.add(g.sum(layer(g, [3, 1, 3])), g.sum(layer(g, 3))))
    optim.Adam(layer).step()
    assert (layer.weight.data != before).any(1).tolist() == [False, True, False, False]
    assert not layer.weight.data[3].any()


def test_a_sparse_embedding_leaves_unused_rows_alone():
    layer = nn.Embedding(4, 2, sparse=True, rng=0)
    before, g = layer.state_dict()["weight"], Graph()
    g.backward(g.sum(layer(g, [2])))
    optim.SGD(layer, lr=0.1, weight_decay=1).step()
    assert (layer.weight.data != before).any(1).tolist() == [False, False, True, False]


def test_a_seed_gives_the_same_weights_in_both_dtypes_and_a_generator_moves_on():
    single, double = nn.Linear(3, 2, rng=5), nn.Linear(3, 2, rng=5, dtype=float)
    np.testing.assert_equal(single.state_dict(), double.astype(np.float32).state_dict())
    rng = np.random.default_rng(5)
    assert (nn.Linear(3, 2, rng=rng).weight != nn.Linear(3, 2, rng=rng).weight).all()


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("Linear", (0, 2), {}, "in_features must be at least 1"),
        ("Linear", (2, 2.0), {}, "out_features must be a whole number"),
        ("Linear", (2, 2, 7), {}, "bias must be True or False"),
        ("Linear", (2, 2), {"dtype": np.int32}, "float32 or float64"),
        ("Linear", (2, 2), {"rng": "seed"}, "rng must be"),
        ("Embedding", (4, 2, 4), {}, "padding_idx"),
        ("Embedding", (4, 2, -5), {}, "padding_idx"),
        ("LayerNorm", ((),), {}, "at least one axis"),
        ("LayerNorm", (2, -1), {}, "eps"),
        ("LayerNorm", (2, True), {}, "eps must be a plain number"),
        ("Conv1d", (2, 2, 3), {"padding": "full"}, "'valid', 'same', 'causal'"),
        ("Conv1d", (2, 2, 3), {"padding": -1}, "at least 0"),
        ("Conv1d", (2, 2, 3), {"padding": (1, 2, 3)}, "a number or a pair"),
        ("Conv1d", (2, 2, 3), {"dilation": 0}, "dilation"),
        ("ElementwiseMultiplication", (2, "backward"), {}, "activation must be one of"),
        ("RNN", (2, 2), {"nonlinearity": "elu"}, "nonlinearity"),
        ("GRU", (2, 2, 0), {}, "num_layers"),
        ("LSTM", (2, 2), {"dropout": 1.5}, "dropout"),
        ("LSTM", (2, 2), {"bias": False, "forget_bias": 1}, "forget_bias needs bias=True"),
        ("LSTMCell", (2, 2), {"forget_bias": np.nan}, "forget_bias"),
        ("MultiplicativeLSTMCell", (0, 2), {}, "input_size"),
    ],
)
def test_a_wrong_option_is_named(name, args, options, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*{message}"):
        getattr(nn, name)(*args, **options)


def test_a_switch_may_be_a_number_and_a_number_a_switch_where_the_meaning_is_plain():
    assert nn.Linear(2, 2, bias=0).bias is None and nn.Linear(2, 2, bias=1).bias is not None
    assert nn.LSTM(2, 2, dropout=False).dropout == 0
    assert nn.LSTMCell(2, 1, forget_bias=True).bias_ih.data[1] == 1
    assert Graph().var([1, 3], ddof=True).item() == 2


@pytest.mark.parametrize("name", ["silu", "log_sigmoid", "softmax"])
def test_any_activation_may_be_given_by_its_name(name):
    y = nn.ElementwiseMultiplication(2, name)(Graph(), [-1, 3])
    assert (y.data == getattr(Graph(), name)([-1, 3]).data).all()
