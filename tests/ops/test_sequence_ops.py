"""The ops that stay finite and exact where their plain formulas do not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, nn
from tests.ops.table import leaves

pytestmark = pytest.mark.filterwarnings("error")
INF = np.inf


@pytest.fixture(params=["plain", "lazy", "compiled", "inner"])
def run(request):
    """y, and the gradients of the sum of its finite entries."""

    def run(op, *arrays, dtype=np.float32):
        def fn(g, *xs):
            y = op(g, *xs)
            return g.sum(g.where(g.abs(y) < INF, y, 0)), y

        xs, g = [Tensor(x, dtype=dtype) for x in arrays], Graph(lazy=request.param == "lazy")
        if request.param == "inner":
            with np.errstate(all="ignore"):
                grads = tape.grad(lambda g, xs: fn(g, *xs)[0])(g, xs)
            return op(g, *xs).data, *[dx.data for dx in grads]
        with g:
            loss, y = (tape.compile(fn) if request.param == "compiled" else fn)(g, *xs)
        g.backward(loss)
        return y.data, *[x.grad for x in xs]

    return run


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logcumsumexp_with_minus_infinity_and_huge_steps(run, dtype):
    x = [-INF, -INF, -1000, -INF, -1000, 1000, 0]
    y, dx = run(lambda g, x: g.logcumsumexp(x, 0), x, dtype=dtype)
    assert_allclose(y, np.logaddexp.accumulate(x), 1e-6)
    assert_allclose(dx, [0, 0, 2.5, 0, 0.5, 2, 0], atol=1e-6)


def test_logcumsumexp_passes_infinity_and_nan_on_to_later_steps_alone():
    y = Graph().logcumsumexp([[0, INF, 1], [0, np.nan, 1]], 1).data
    assert_array_equal(y, [[0, INF, INF], [0, np.nan, np.nan]])


def test_logaddexp_at_ties_and_infinities(run):
    y, da, db = run(Graph.logaddexp, [3, -INF, -INF, 1e30, INF], [3, 2, -INF, 0, INF])
    assert_allclose(y, [3 + np.log(2), 2, -INF, 1e30, INF], 1e-6)
    assert (da.tolist(), db.tolist()) == ([0.5, 0, 0, 1, 0], [0.5, 1, 0, 0, 0])
    assert_allclose(tape.hessian(lambda g, x: g.logaddexp(x, 3))(3.0), 0.25)


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 2.0**23), (np.float64, 2.0**50)])
def test_var_far_from_zero(run, dtype, far):
    y, dx = run(Graph.var, far + np.array([0, 1, 1, 0, 0, 1]), dtype=dtype)
    assert_allclose(y, 0.25, 1e-6)
    assert_allclose(dx, np.array([-1, 1, 1, -1, -1, 1]) / 6, 1e-6)


def test_linear_scan_with_gates_of_exactly_zero(run):
    y, da, db, dh = run(Graph.linear_scan, [2, 0, 3, 0], [1, 5, 1, 7], 10)
    assert (y.tolist(), dh) == ([21, 5, 16, 7], 2)
    assert (da.tolist(), db.tolist()) == ([10, 84, 5, 16], [1, 4, 1, 1])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1,)])
def test_scans_take_empty_arrays(shape):
    x, h, g = Tensor(np.ones(shape)), Tensor(np.ones(shape[1:])), Graph()
    y = g.add(g.linear_scan(x, x, h), g.logcumsumexp(x, 0))
    g.backward(g.sum(y))
    assert y.shape == shape and h.grad.sum() == x.size


def test_a_wide_scan_is_the_same_on_any_number_of_threads(set_threads):
    def results(count):
        set_threads(count)
        g, (a, b) = Graph(), map(Tensor, np.random.default_rng(0).uniform(-1, 1, (2, 70, 3001)))
        g.backward(g.sum(y := g.linear_scan(a, b)))
        return [x.tobytes() for x in (y.data, a.grad, b.grad)]

    assert results(1) == results(2)


def test_silu_and_log_sigmoid_at_infinity(run):
    y, dx = run(Graph.silu, [-INF, -1e30, 1e30])
    assert (y.tolist(), dx.tolist()) == ([0, 0, np.float32(1e30)], [0, 0, 1])
    y, dx = run(Graph.log_sigmoid, [-1e30, INF])
    assert (y.tolist(), dx.tolist()) == ([np.float32(-1e30), 0], [1, 0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, x: g.einsum("ij,ij", x, x.data.T), "the letter i stands for two sizes"),
        (lambda g, x: g.einsum("ij->k", x), "einsum: 'ij->k' does not fit"),
        (lambda g, x: g.einsum("i", x), "does not fit the shapes"),
        (lambda g, x: g.einsum(x, "ij"), "equation comes first"),
        (lambda g, x: g.take_along_axis(x, [0, 1], 1), "need the axes of x"),
        (lambda g, x: g.take_along_axis(x, [[3], [0]], 1), "id 3 is out of range"),
        (lambda g, x: g.take_along_axis(x, [[0]] * 3, 1), "cannot broadcast"),
        (lambda g, x: g.squeeze(x, 0), "does not have the size 1"),
        (lambda g, x: g.expand_dims(x, 3), "axis 3 is out of range"),
        (lambda g, x: g.pad(x, (1, 1, 2, 2)), "for each axis"),
        (lambda g, x: g.pad(x, -1), "at least 0"),
        (lambda g, x: g.var(x, 0, ddof=2), "must be below the number of entries, 2"),
        (lambda g, x: g.linear_scan(x, x, x), "h must fit one step"),
        (lambda g, x: g.dropout(x, 0.5, (2,)), "axis 2 is out of range"),
        (lambda g, x: g.conv1d(x, np.ones((4, 1, 1)), groups=3), "cannot share the 4 outputs"),
        (lambda g, x: nn.Conv1d(3, 4, 1, groups=2), "must divide"),
        (lambda g, x: np.sum(x), "cannot become an array"),
        (lambda g, x: x.sum(dim=0), "takes no dim=: write `axis=`"),
    ],
)
def test_a_wrong_call_is_refused_in_the_ops_words(call, words):
    with Graph() as g, pytest.raises((ValueError, TypeError, IndexError), match=words):
        call(g, Tensor(np.ones((2, 3))))


def test_a_tensors_methods_record_as_numpys_compute():
    def chain(x):
        return (
            x.transpose().reshape(3, 2, 1).transpose(2, 0, 1).max(-1).mean(0, keepdims=True).sum()
        )

    x = Tensor([[1, 5, 2], [4, 3, 6]])
    with Graph() as g:
        g.backward(y := chain(x))
        with pytest.raises(ValueError, match="swapaxes"):
            x.transpose(0, 1)
    assert y.item() == chain(x.data) and x.grad.tolist() == [[0, 1, 0], [1, 0, 1]]
    with pytest.raises(RuntimeError, match="needs a graph"):
        x.sum()


OPTIONS = {"rng": 0, "dtype": np.float64}
LAYERS = {
    "lstm": lambda: nn.LSTM(2, 3, bidirectional=True, num_layers=2, **OPTIONS),
    "gru": lambda: nn.GRU(2, 3, **OPTIONS),
    "cell": lambda: nn.Recurrent(nn.LSTMCell(2, 3, **OPTIONS), reverse=True),
    "compiled cell": lambda: nn.Recurrent(tape.compile(nn.LSTMCell(2, 3, **OPTIONS))),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("lengths", [[0, 3, 0, 1], [0, 0, 0, 0]])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_length_of_zero_passes_the_state_through(kind, lengths, has_state, compiled):
    layer, rng, lengths = LAYERS[kind](), np.random.default_rng(0), np.array(lengths)
    values, real = rng.normal(size=(3, 4, 2)), lengths > 0
    shapes = [one.shape for one in leaves(layer(Graph(), values)[1])]
    firsts = [rng.normal(size=shape) * has_state for shape in shapes]
    values[np.arange(3)[:, None] >= lengths] = np.nan

    def fn(g, x, state, lengths):
        state = (tuple(state) if len(state) > 1 else state[0]) if has_state else None
        y, lasts = layer(g, x, state, lengths=lengths)
        return g.sum(g.stack([g.sum(one) for one in (y, *leaves(lasts))])), y, leaves(lasts)

    def results(call, rows):
        layer.zero_grad()
        g, x, state = Graph(), Tensor(values[:, rows]), [Tensor(h[..., rows, :]) for h in firsts]
        loss, y, lasts = call(g, x, state, lengths[rows])
        g.backward(loss)
        return (
            [y.data, x.grad, *[h.data for h in lasts]],
            state,
            [w.grad.copy() for w in layer.parameters()],
        )

    found, state, grads = results(tape.compile(fn) if compiled else fn, slice(None))
    zeros = [np.zeros_like(x) for x in found[:2]]
    for ours, expected in zip(found, [*zeros, *firsts], strict=True):
        assert_array_equal(ours[..., ~real, :], expected[..., ~real, :])
    assert all((h.grad[..., ~real, :] == has_state).all() for h in state)
    if not real.any():
        assert not any(grad.any() for grad in grads)
        return
    alone, _, their_grads = results(fn, real)
    for ours, theirs in zip(
        [x[..., real, :] for x in found] + grads, alone + their_grads, strict=True
    ):
        assert_allclose(ours, theirs, atol=1e-12, equal_nan=False)
