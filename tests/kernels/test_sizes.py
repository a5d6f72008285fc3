"""Results at sizes that do not fill a vector (16), a tile (6) or a block (96 and 256)."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tape import Graph, Tensor
from tape.kernels import products

SIZES = [1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 95, 96, 97, 255, 256, 257]
GATES = {"rnn": 1, "gru": 3, "lstm": 4}
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_layer = pytest.mark.parametrize("op", GATES)


def whole_numbers(rng, dtype, *shape):
    """Their products and sums are exact, so any order of addition must give the same bits."""
    return rng.integers(-4, 5, shape).astype(dtype)


def triples(rng):
    """Every size in every position, beside 1 and beside other sizes."""
    for size, position in itertools.product(SIZES, range(3)):
        for others in ([1, 1], [1, rng.choice(SIZES)], *rng.choice(SIZES, (2, 2)).tolist()):
            yield *others[:position], size, *others[position:]


@both_dtypes
def test_matmul_and_linear(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in [*triples(rng), (257, 256, 255), (97, 1031, 97)]:
        left, right, dy = (whole_numbers(rng, dtype, *shape) for shape in [(m, k), (k, n), (m, n)])
        a, b, weight, g = Tensor(left), Tensor(right), Tensor(right.T), Graph()
        y = g.add(g.matmul(a, b), g.linear(a, weight))
        g.backward(y, dy)
        assert_array_equal(y.data, 2 * left @ right)
        assert_array_equal(a.grad, 2 * dy @ right.T)
        assert_array_equal([b.grad, weight.grad.T], [left.T @ dy] * 2)


@both_dtypes
@pytest.mark.parametrize("threads", [1, 3])
def test_many_rows_through_a_small_weight(dtype, threads, set_threads):
    set_threads(threads)
    rng = np.random.default_rng(0)
    edges = [(31, 512), (32, 512), (128, 512), (129, 512), (513, 33), (511, 47), (65, 97)]
    for (k, n), m in itertools.product(edges, [767, 768, 769, 2003]):
        rows, values, dy = (whole_numbers(rng, dtype, *shape) for shape in [(m, k), (n, k), (m, n)])
        x, weight = Tensor(rows), Tensor(values)
        for _ in range(2):  # the second pass adds to the first
            g = Graph()
            y = g.linear(x, weight)
            g.backward(y, dy)
        assert np.array_equal(y.data, rows @ values.T), (m, k, n)
        assert np.array_equal(x.grad, 2 * dy @ values), (m, k, n)
        assert np.array_equal(weight.grad, 2 * dy.T @ rows), (m, k, n)


@both_dtypes
@pytest.mark.parametrize("uses", [1, 7])
def test_a_matrix_times_vectors_on_either_side(dtype, uses):
    rng = np.random.default_rng(0)
    for m, n, on_the_left in itertools.product(SIZES, SIZES, [False, True]):
        if uses > 1 and (m + n) % 5:
            continue
        shapes = (m, n), (uses, n), (uses, m)
        matrix, vectors, dy = (whole_numbers(rng, dtype, *shape) for shape in shapes)
        w, xs, g = Tensor(matrix.T if on_the_left else matrix), [*map(Tensor, vectors)], Graph()
        y = g.stack([g.matmul(x, w) if on_the_left else g.matmul(w, x) for x in xs])
        g.backward(y, dy)
        dw = w.grad.T if on_the_left else w.grad
        assert np.array_equal(y.data, vectors @ matrix.T), (m, n)
        assert np.array_equal([x.grad for x in xs], dy @ matrix), (m, n)
        assert np.array_equal(dw, dy.T @ vectors), (m, n)


@both_dtypes
@pytest.mark.parametrize("transposed", [False, True])
def test_the_packed_product_writes_its_own_rows_and_no_others(dtype, transposed):
    rng = np.random.default_rng(0)
    for m, k, n in triples(rng):
        a, b = whole_numbers(rng, dtype, m, k), whole_numbers(rng, dtype, k, n)
        panels = products.packed(b.T.copy() if transposed else b, transposed)
        c = np.full((m + 2, n), 9, dtype)
        products.multiply(a, panels, c[1:-1], products.ASSIGN)
        products.multiply(a, panels, c[1:-1], products.ADD)
        assert_array_equal(c, np.pad(2 * a @ b, [(1, 1), (0, 0)], constant_values=9))


@both_dtypes
def test_nan_in_one_row_or_column_of_a_product_stays_there(dtype):
    for m, n in itertools.product([2, 5, 7], [2, 15, 17]):
        matrix = np.ones((m, n), dtype)
        matrix[1, 0] = np.nan
        for a, b in [(matrix, np.ones(n, dtype)), (np.ones(m, dtype), matrix)]:
            assert_array_equal(Graph().matmul(a, b).data, a @ b)


@both_dtypes
def test_cross_entropy_and_lookup_against_their_composed_twins(dtype):
    rng = np.random.default_rng(0)
    for K in SIZES:
        values, ids, labels = rng.normal(0, 3, (4, K)), [3, 0, 3], np.array([0, K - 1, K // 2])
        table, twin, g = Tensor(values, dtype=dtype), Tensor(values, dtype=dtype), Graph()
        fused = g.softmax_cross_entropy(g.lookup(table, ids), labels)
        composed = g.neg(g.index(g.log_softmax(g.matmul(np.eye(4)[ids], twin)), (range(3), labels)))
        g.backward(g.add(fused, composed), [1, -2, 3])
        tolerance = 100 * np.finfo(dtype).eps
        assert_allclose(fused.data, composed.data, atol=tolerance)
        assert_allclose(table.grad, twin.grad, atol=tolerance)


def composed_step(g, op, p, q, state):
    if op == "rnn":
        return [g.tanh(p + q)]
    if op == "gru":
        (pr, pz, pn), (qr, qz, qn) = g.split(p, 3), g.split(q, 3)
        z = g.sigmoid(pz + qz)
        return [(1 - z) * g.tanh(pn + g.sigmoid(pr + qr) * qn) + z * state[0]]
    i, f, u, o = g.split(p + q, 4)
    c = g.sigmoid(f) * state[1] + g.sigmoid(i) * g.tanh(u)
    return [g.sigmoid(o) * g.tanh(c), c]


def composed(g, op, x, weights, state, lengths, reverse, table):
    """A fused layer's twin, from the simple ops."""
    x, ys = x if table is None else g.lookup(table, x), {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        p, q = g.linear(x[t], *weights[::2]), g.linear(state[0], *weights[1::2])
        valid = True if lengths is None else t < lengths[:, None]
        new = composed_step(g, op, p, q, state)
        state = [g.where(valid, *pair) for pair in zip(new, state, strict=True)]
        ys[t] = g.where(valid, new[0], 0)
    return [g.stack([ys[t] for t in sorted(ys)]), *state]


def fused(g, op, x, weights, state, lengths, reverse, table):
    state = tuple(state) if op == "lstm" else state[0]
    y, last = getattr(g, op)(x, *weights, state, lengths=lengths, reverse=reverse, table=table)
    return [y, *last] if op == "lstm" else [y, last]


def outcome(layer, op, dtype, sizes, ragged=False, reverse=False, vocabulary=0, padding=None):
    """Every output and every gradient of a layer, on seeded values."""
    (T, B, I, H), rng = sizes, np.random.default_rng(0)  # noqa: E741

    def tensor(*shape, scale=1.0):
        return Tensor(np.float32(rng.normal(0, scale, shape)), dtype=dtype)

    width = GATES[op] * H
    weights = [tensor(width, n, scale=n**-0.5) for n in (I, H)] + [tensor(width), tensor(width)]
    state = [tensor(B, H) for _ in range(2 if op == "lstm" else 1)]
    table = tensor(vocabulary, I) if vocabulary else None
    x = rng.integers(0, vocabulary, (T, B)) if vocabulary else tensor(T, B, I)
    lengths = rng.integers(1, T + 1, B) if ragged else None
    if padding is not None:
        (x if vocabulary else x.data)[np.arange(T)[:, None] >= lengths] = padding
    with Graph() as g:
        ys = layer(g, op, x, weights, state, lengths, reverse, table)
        g.backward(sum(g.vdot(y, np.float32(rng.normal(size=y.shape))) for y in ys))
    return [y.data for y in ys] + [
        one.grad for one in (*weights, *state, table if vocabulary else x)
    ]


def require_twins_agree(op, dtype, *how):
    found, expected = outcome(fused, op, dtype, *how), outcome(composed, op, np.float64, *how)
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == dtype
        assert abs(one - other).max() <= 200 * np.finfo(dtype).eps * max(abs(other).max(), 1), how


@both_dtypes
@every_layer
def test_fused_layers_at_every_width_and_batch_size(op, dtype):
    rng = np.random.default_rng(0)
    for size in SIZES:
        for sizes in [(3, 1, 3, size), (3, 7, size, size), (2, size, 2, 5)]:
            ragged, reverse = rng.random(2) < 0.5
            require_twins_agree(op, dtype, sizes, ragged, reverse, rng.choice([0, 0, 5]))


@both_dtypes
@every_layer
def test_fused_layers_with_every_mix_of_lengths_reversal_and_table(op, dtype):
    sizes = [(1, 1, 1, 1), (5, 1, 3, 17), (2, 3, 3, 7), (5, 7, 3, 17)]
    for how in itertools.product(sizes, [False, True], [False, True], [0, 1, 2, 50]):
        require_twins_agree(op, dtype, *how)


@every_layer
@pytest.mark.parametrize("threads", [2, 3])
def test_fused_layers_split_over_threads(op, threads, set_threads):
    set_threads(threads)
    for how in [(False, False, 0), (True, True, 11)]:
        require_twins_agree(op, np.float32, (8, 29, 16, 257), *how)


@every_layer
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("vocabulary", "junk"), [(0, np.nan), (0, np.inf), (5, -1), (50, 10**9)])
def test_what_padding_holds_changes_no_bit(op, reverse, vocabulary, junk):
    how = op, np.float32, (5, 7, 3, 9), True, reverse, vocabulary
    for one, other in zip(outcome(fused, *how, junk), outcome(fused, *how), strict=True):
        assert_array_equal(one, other)


@every_layer
def test_nan_in_one_example_reaches_no_other(op):
    x, weight = Tensor(np.ones((4, 7, 5), np.float32)), np.full((GATES[op] * 5, 5), 0.1)
    x.data[1, 3, 0] = np.nan
    g = Graph()
    y, _ = getattr(g, op)(x, weight, weight)
    g.backward(y, np.ones(y.shape))
    for values in (y.data, x.grad):
        assert np.flatnonzero(np.isnan(values).any((0, 2))).tolist() == [3]
