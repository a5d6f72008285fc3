"""Sums of very many float32 terms do not drift, however the op is run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor
from tape.sparse import SparseTensor

IDS = np.where(np.arange(200_000) % 4, 2, 0)
PICKS = {
    "lookup": lambda g, x, ids: g.lookup(x, ids),
    "from the end": lambda g, x, ids: g.index(x, ids - 3),
    "pairs": lambda g, x, ids: g.index(x, (ids[:, None], [1, 0])),
    "with a slice": lambda g, x, ids: g.index(x, (ids, slice(None, None, -1))),
}
EXPECTED = np.array([[1, 1], [0, 0], [3, 3]]) / 8
every_pick = pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)


@every_pick
@pytest.mark.parametrize("kind", [Tensor, SparseTensor])
def test_on_the_plain_tape(pick, kind):
    g, x = Graph(), kind(np.ones((3, 2), np.float32))
    x.accumulate(np.ones((1, 2)), at=np.array([2]))
    g.backward(g.mean(pick(g, x, IDS)))
    assert_allclose(x.grad, EXPECTED + np.array([[0], [0], [1]]), rtol=1e-6)


@every_pick
def test_compiled(pick):
    x = Tensor(np.ones((3, 2), np.float32))
    tape.compile(lambda g, ids: g.mean(pick(g, x, ids)), strict=True)(IDS)
    assert_allclose(x.grad, EXPECTED, rtol=1e-6)


@every_pick
def test_in_a_gradient_that_is_itself_differentiated(pick):
    def loss(g, x):
        return g.mean(g.mul(0.5, g.power(pick(g, x, IDS), 2)))

    dx = tape.grad(loss)(Graph(), Tensor(np.ones((3, 2), np.float32)))
    assert_allclose(dx.data, EXPECTED, rtol=1e-6)


N = 300_000
PRODUCTS = {
    "a dot product": (Graph.matmul, (N,), (N,)),
    "a vector by a matrix": (Graph.matmul, (N,), (N, 3)),
    "a stack of rows": (Graph.matmul, (2, 1, N), (2, N, 3)),
    "a weight's gradient": (Graph.linear, (N, 3), (2, 3)),
    "a recurrent bias": (lambda g, *xs: g.rnn(*xs)[0], (N // 500, 500, 2), (2, 2), (2, 2), (2,)),
    "a recurrent table": (
        lambda g, table, *xs: g.rnn(IDS.reshape(-1, 500), *xs, table=table)[0],
        *[(3, 2), (2, 2), (2, 2)],
    ),
}


@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
def test_a_long_product_does_not_drift(case):
    def results(dtype):
        g, xs = Graph(), [Tensor(np.full(shape, 0.1, "f"), dtype=dtype) for shape in case[1:]]
        g.backward(y := g.mean(case[0](g, *xs)))
        return y.data, *[x.grad for x in xs]

    for single, double in zip(results(np.float32), results(np.float64), strict=True):
        assert_allclose(single, double, rtol=5e-5)
