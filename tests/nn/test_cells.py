from collections import namedtuple

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.nn.comparing import assert_agree, flatten, nested, ours, random

CELLS = {
    "rnn": (nn.RNNCell, {}),
    "gru": (nn.GRUCell, {}),
    "gru-reset-first": (nn.GRUCell, {"reset_after": False}),
    "lstm": (nn.LSTMCell, {"forget_bias": 1}),
    "mlstm": (nn.MultiplicativeLSTMCell, {}),
    "norm": (nn.LayerNormLSTMCell, {"forget_bias": 1}),
    "slstm": (nn.SLSTMCell, {}),
    "slstm-exp": (nn.SLSTMCell, {"forget_gate": "exp"}),
    "nested": (nn.NestedLSTMCell, {}),
    "nested-multiplicative": (nn.NestedLSTMCell, {"multiplicative": True}),
    "delta": (nn.DeltaRNNCell, {}),
    "ind": (nn.IndRNNCell, {}),
    "ind-bipolar": (nn.IndRNNCell, {"nonlinearity": "bipolar_elu"}),
}
EVERY_CELL = pytest.mark.parametrize("name", CELLS)


def make(name, input_size=2):
    """A cell in float64 with no weight left at a special value such as 0 or 1."""
    kind, options = CELLS[name]
    cell, rng = kind(input_size, 3, **options, dtype=np.float64), np.random.default_rng(0)
    for parameter in cell.parameters():
        nn.init.normal(parameter, std=0.7, rng=rng)
    return cell


def step(name):
    """A cell's weights, an input, a state, and the state that it makes of them."""
    cell, x, seeds = make(name), random(2), iter(range(2, 9))
    state = nested(lambda _: random(3, seed=next(seeds)), cell(Graph(), x)[1])
    h, new = cell(Graph(), x, state)
    assert h is flatten(new)[0]
    return cell.state_dict(), x, state, [part.data for part in flatten(new)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gates(w, prefix, x, h):
    if prefix + "weight_im" in w:
        h = (w[prefix + "weight_im"] @ x) * (w[prefix + "weight_hm"] @ h)
    total = w[prefix + "weight_ih"] @ x + w[prefix + "weight_hh"] @ h
    i, f, u, o = np.split(total + w[prefix + "bias_ih"] + w[prefix + "bias_hh"], 4)
    return sigmoid(i), sigmoid(f), np.tanh(u), sigmoid(o)


@pytest.mark.parametrize("name", ["nested", "nested-multiplicative"])
def test_the_nested_lstm_keeps_its_inner_cells_output_as_memory(name):
    w, x, (h, c, d), found = step(name)
    assert ("inner.weight_im" in w) == ("outer.weight_im" in w) == (name != "nested")
    i, f, u, o = gates(w, "outer.", x, h)
    inner_i, inner_f, inner_u, inner_o = gates(w, "inner.", i * u, f * c)
    d = inner_f * d + inner_i * inner_u
    c = inner_o * np.tanh(d)
    assert_agree(found, [o * np.tanh(c), c, d])


def test_the_layer_norm_lstm_follows_its_formula():
    w, x, (h, c), found = step("norm")

    def norm(name, v):
        return (v - v.mean()) / np.sqrt(v.var() + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    total = norm("norm_ih", w["weight_ih"] @ x) + norm("norm_hh", w["weight_hh"] @ h)
    i, f, u, o = np.split(total, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(u)
    assert_agree(found, [sigmoid(o) * np.tanh(norm("norm_c", c)), c])


@pytest.mark.parametrize(("name", "forget"), [("slstm", sigmoid), ("slstm-exp", np.exp)])
def test_the_slstms_stabiliser_changes_no_output(name, forget):
    cell, xs = make(name), random((8, 2))
    (y, (_, last_c, last_n, m)), w = nn.Recurrent(cell)(Graph(), xs), cell.state_dict()
    h = c = n = np.zeros(3)
    for x, found in zip(xs, y.data, strict=True):
        total = w["weight_ih"] @ x + w["weight_hh"] @ h + w["bias_ih"] + w["bias_hh"]
        i, f, u, o = np.split(total, 4)
        c, n = forget(f) * c + np.exp(i) * np.tanh(u), forget(f) * n + np.exp(i)
        assert_agree([found], [h := sigmoid(o) * c / n])
    assert_agree([last_c.data * np.exp(m.data), last_n.data * np.exp(m.data)], [c, n])


@pytest.mark.parametrize("name", ["slstm", "slstm-exp"])
def test_the_slstm_stays_finite_on_huge_inputs(name):
    layer, x = nn.Recurrent(make(name)).astype(np.float32), 1e4 * random((30, 8, 2), np.float32)
    y, *rest = ours(layer, layer, x)
    assert abs(y).max() <= 1 and all(np.isfinite(part).all() for part in rest)


def test_the_delta_rnn_follows_its_formula():
    w, x, h, found = step("delta")
    p, q = w["weight_ih"] @ x, w["weight_hh"] @ h
    s = np.tanh(w["alpha"] * p * q + w["beta1"] * q + w["beta2"] * p + w["bias"])
    r = sigmoid(p + w["bias_r"])
    assert_agree(found, [r * h + (1 - r) * s])


def test_the_delta_rnns_state_is_bounded():
    y, _ = nn.Recurrent(nn.DeltaRNNCell(2, 3, rng=0))(Graph(), 100 * random((50, 2)))
    assert 0.9 < abs(y.data).max() <= 1 + 1e-6


def test_the_indrnn_by_hand():
    cell = nn.IndRNNCell(1, 2)
    cell.load_state_dict({"weight_ih": [[1], [-1]], "weight_hh": [0.5, 2], "bias": [0, 3]})
    y, _ = nn.Recurrent(cell)(Graph(), [[2], [6]])
    assert y.data.tolist() == [[2, 1], [7, 0]]


def test_the_gru_that_resets_first_follows_its_formula():
    w, x, h, found = step("gru-reset-first")
    W, U = np.split(w["weight_ih"], 3), np.split(w["weight_hh"], 3)
    b = np.split(w["bias_ih"] + w["bias_hh"], 3)
    r, z = (sigmoid(W[k] @ x + U[k] @ h + b[k]) for k in (0, 1))
    assert_agree(found, [z * h + (1 - z) * np.tanh(W[2] @ x + U[2] @ (r * h) + b[2])])


@pytest.mark.parametrize("batch", [(), (1,), (4,)])
def test_a_gru_without_input_is_one_whose_input_is_zero(batch):
    cell, full, h = make("gru", 0), make("gru"), random((*batch, 3))
    full.weight_hh, full.bias_ih, full.bias_hh = cell.parameters()[1:]
    expected = ours(lambda g, h: full(g, np.zeros((*batch, 2)), h), cell, h)
    for x in (None, np.zeros((*batch, 0))):
        assert_agree(ours(lambda g, h, x=x: cell(g, x, h), cell, h), expected)
    assert nn.Recurrent(cell)(Graph(), np.zeros((5, *batch, 0)), h)[0].shape == (5, *batch, 3)
    g = Graph()
    g.backward(g.sum(cell(g, None, h)[0]))
    tape.optim.Adam(cell).step()


@EVERY_CELL
def test_gradients_match_finite_differences(name):
    layer = nn.Recurrent(make(name))
    x = Tensor(random((3, 2, 2)))
    state = nested(lambda part: Tensor(random(part.shape)), layer(Graph(), x)[1])

    def run(g, x):
        y, last = layer(g, x, state, lengths=[3, 2])
        return g.concat([y, g.stack(flatten(last))], 0)

    tape.gradcheck(run, x, params=layer.parameters() + flatten(state))


@EVERY_CELL
def test_no_state_is_zeros_and_a_batch_is_its_examples(name):
    cell, x = make(name), random((4, 2))
    h, state = cell(Graph(), x)
    zeros = nested(lambda part: np.zeros(3), state)
    assert_agree(h.data, [cell(Graph(), row, zeros)[0].data for row in x])


@EVERY_CELL
def test_a_float32_cell_stays_float32_and_a_seed_repeats(name):
    kind, options = CELLS[name]
    first, second = (kind(2, 3, **options, rng=7) for _ in range(2))
    np.testing.assert_equal(first.state_dict(), second.state_dict())
    assert {y.dtype.name for y in flatten(first(Graph(), random(2)))} == {"float32"}


@EVERY_CELL
def test_forward_records_on_its_own_graph_inside_another(name):
    cell, x = make(name), random(2)
    with Graph() as other:
        h, _ = cell.forward(Graph(), x)
    assert len(other) == 0 and h.data.tolist() == cell(Graph(), x)[0].data.tolist()


@EVERY_CELL
def test_a_wrong_input_or_state_is_named(name):
    cell = make(name)
    _, state = cell(Graph(record=False), np.ones((1, 2)))
    with pytest.raises(ValueError, match=rf"{type(cell).__name__}: x has shape \(5,\)"):
        cell(Graph(), np.ones(5))
    with pytest.raises(ValueError, match=r"a state has shape \(1, 3\).*needs \(4, 3\)"):
        cell(Graph(), np.ones((4, 2)), state)  # it would broadcast
    with pytest.raises(TypeError, match="the state must be"):
        cell(Graph(), np.ones((1, 2)), (state,) * 5)
    with pytest.raises(TypeError, match="None only if input_size is 0"):
        cell(Graph(), None)


Memory = namedtuple("Memory", "h extras")


class UsersCell(nn.Module):
    """It has a nested state that holds a matrix, and is NaN on an input of zeros."""

    def __init__(self):
        self.mix = nn.Linear(2, 3, rng=0, dtype=np.float64)

    def forward(self, g, x, state=None):
        h = self.mix(g, g.div(x, g.sqrt(g.sum(g.mul(x, x), -1, keepdims=True))))
        outer = g.mul(g.reshape(h, (*h.shape, 1)), [1, 2])
        if state is not None:
            h, outer = g.tanh(g.add(h, state.h)), g.add(outer, state.extras[0])
        return h, Memory(h, (outer, None))


@pytest.mark.parametrize("junk", [np.nan, np.inf, 0])
@pytest.mark.parametrize("name", [*CELLS, "user"])
def test_padding_affects_no_output_state_or_gradient(name, junk):
    layer = nn.Recurrent(UsersCell() if name == "user" else make(name))
    x, lengths = random((5, 3, 2)), [1, 5, 3]
    x[np.arange(5)[:, None] >= lengths] = junk

    def one_by_one(g, x):
        results = []
        for b, length in enumerate(lengths):
            y, state = layer(g, g.index(x, np.s_[:length, b]))
            results.append([g.concat([y, np.zeros((5 - length, 3))], 0), *flatten(state)])
        y, *state = zip(*results, strict=True)
        return g.stack(y, 1), [g.stack(part) for part in state]

    assert_agree(
        ours(lambda g, x: layer(g, x, lengths=lengths), layer, x), ours(one_by_one, layer, x)
    )


@pytest.mark.parametrize("lengths", [2, [2]])
def test_one_example_may_have_a_length(lengths):
    layer, x = nn.Recurrent(make("gru")), random((4, 2))
    y, h = layer(Graph(), x, lengths=lengths)
    assert_agree([h.data, y.data[2:]], [layer(Graph(), x[:2])[1].data, np.zeros((2, 3))])


def test_a_plain_function_is_a_cell():
    def running_sum(g, x, total):
        total = x if total is None else g.add(total, x)
        return total, total

    y, total = nn.Recurrent(running_sum)(Graph(), [[1], [2], [3]])
    assert y.data.tolist() == [[1], [3], [6]] and total.item() == 6


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((0, 2, 2), None, "at least one step"),
        ((2,), None, "x has shape"),
        ((4, 2, 2), [4], "one length for each example"),
        ((4, 2, 2), [4, -1], "from 0 to the 4 steps of x, not -1"),
        ((4, 2, 2), [4, 5], "not 5"),
        ((4, 2, 2), [4, 1.5], "must be an integer"),
    ],
)
def test_recurrent_names_a_wrong_argument(shape, lengths, message):
    with pytest.raises((TypeError, ValueError), match=f"Recurrent: .*{message}"):
        nn.Recurrent(make("rnn"))(Graph(), np.ones(shape), lengths=lengths)


def test_recurrent_refuses_what_is_not_a_cell():
    with pytest.raises(TypeError, match="takes a cell"):
        nn.Recurrent(nn.GRUCell)
    with pytest.raises(TypeError, match=r"must return a pair"):
        nn.Recurrent(lambda g, x, state: x)(Graph(), np.ones((3, 2, 2)))
    with pytest.raises(ValueError, match="batch axis first"):
        nn.Recurrent(lambda g, x, state: (x, g.sum(x)))(Graph(), np.ones((3, 2, 2)), None, [3, 1])


@pytest.mark.filterwarnings("error")  # the compiler warns if the Python must run
@EVERY_CELL
def test_a_cell_over_a_padded_batch_compiles(name):
    layer, x = nn.Recurrent(make(name)).astype(np.float32), random((4, 2, 2), np.float32)

    def loss(g, x, lengths):
        return g.sum(layer(g, x, lengths=lengths)[0])

    compiled = tape.compile(loss)
    for lengths in np.array([[4, 2], [1, 3]]):
        expected = loss(Graph(), x, lengths).item()
        assert float(compiled(x, lengths)) == pytest.approx(expected, abs=1e-5)
