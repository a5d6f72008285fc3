"""`vjp`, and how `jacobian` gets its rows or columns, against values worked by hand."""

import gc
import tracemalloc

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor
from tape.derivatives import linear
from tests.derivatives.test_vmap import clip_gradient, normal


def spoiling(g, x):
    (x,) = g.operands(x)
    slope = 2 * x.data

    def backward(dy):
        slope[...] *= dy
        x.accumulate(slope, fresh=True)

    return g.record("spoiling", x.data**2, (x,), backward)


@numba.njit
def _twice(x):
    return 2 * x


def with_a_kernel(g, x):
    (x,) = g.operands(x)
    return g.record("kernel", x.data**2, (x,), lambda dy: x.accumulate(_twice(x.data * dy)))


@pytest.mark.parametrize("square", [lambda g, x: x * x, spoiling, with_a_kernel])
def test_a_pullback_repeats_and_a_jacobian_is_right_with_any_op(square):
    x, calls = normal(40), []
    y, pullback = tape.vjp(lambda g, x: calls.append(1) or square(g, x), x)
    y[...] = 0
    found = [pullback(dy)[0] for dy in np.eye(40)]
    assert_allclose(found, np.diag(2 * x))
    assert_allclose(tape.vmap(pullback)(np.eye(40))[0], found)
    assert len(calls) == 1
    for _ in range(6):
        assert_allclose(tape.jacobian(square, x), found)


def test_results_and_primals_may_be_nested():
    def fn(g, p, b):
        return {"product": p["a"] * b, "pair": (b, g.sum(p["a"]))}

    y, pullback = tape.vjp(fn, {"a": [1.0, 2.0]}, 3.0)
    dp, db = pullback({"pair": (10, 100), "product": [1, 0]})
    assert (y["product"].tolist(), dp["a"].tolist(), db) == ([3, 6], [103, 100], 11)


def test_on_a_graph_a_pullback_can_be_differentiated_and_mapped():
    w, dy = Tensor([2.0, 3.0]), Tensor([1.0, 10.0])
    with Graph() as g:
        _, pullback = tape.vjp(lambda g, x: w * x * x, g, np.float32([1, 2]))
        (rows,) = tape.vmap(pullback)(g, np.eye(2))
        g.backward(g.sum(pullback(dy)[0]) + g.sum(rows))
    assert rows.data.tolist() == [[4, 0], [0, 12]]
    assert (w.grad.tolist(), dy.grad.tolist()) == ([4, 44], [4, 12])


def test_it_compiles():
    def both(g, x, dy):
        _, pullback = tape.vjp(lambda g, x: g.sin(x), x, g=g)
        return pullback(dy)[0] + pullback(2 * dy)[0]

    x, dy = normal(3), normal(3, seed=1)
    compiled = tape.compile(both, backward=False, strict=True)
    assert_allclose(compiled(x, dy).data, 3 * np.cos(x) * dy)


@pytest.mark.parametrize("first", [lambda: (), lambda: (Graph(),), lambda: (Graph(record=False),)])
def test_a_weight_that_changes_before_the_pullback_is_an_error(first):
    w = Tensor([2.0, 3.0])
    _, pullback = tape.vjp(lambda g, x: w * x, *first(), np.float32([0, 0]))
    pullback([1, 1])
    w.data -= 1
    with pytest.raises(RuntimeError, match="gradients would be wrong"):
        pullback([1, 1])
    assert not w.has_grad


def test_a_pullback_leaves_the_collector_running():
    before = gc.get_threshold()
    _, pullback = tape.vjp(lambda g, x: x * x, 3.0)
    assert (gc.get_threshold(), pullback(1)) == (before, (6,))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pullback: pullback([1]), ValueError, r"shape \(2,\), its gradient \(1,\)"),
        (lambda pullback: pullback(1, 2), TypeError, "one argument"),
        (
            lambda pullback: tape.grad(lambda g, dy: g.sum(pullback(g, dy)[0]))([1, 1]),
            TypeError,
            "Pass a graph",
        ),
        (lambda _: tape.vjp(spoiling), TypeError, "needs the arguments"),
    ],
)
def test_a_bad_call_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call(tape.vjp(spoiling, [1, 2])[1])


@pytest.mark.parametrize(
    ("rows", "columns", "used"), [(20, 30, "pulled_back"), (30, 20, "pushed_forward")]
)
def test_a_jacobian_takes_the_cheaper_way_in_chunks(monkeypatch, rows, columns, used):
    A, x, sizes = normal(rows, columns), normal(columns, seed=1), []
    method = getattr(linear.Linearized, used)
    monkeypatch.setattr(linear, "CHUNK", 7 * (columns + 2 * rows))
    monkeypatch.setattr(
        linear.Linearized,
        used,
        lambda self, g, xs: sizes.append(g.trace.size) or method(self, g, xs),
    )
    found = tape.jacobian(lambda g, x: g.sin(A @ x), x)
    assert_allclose(found, np.cos(A @ x)[:, None] * A)
    assert sizes == [7, 7, 6]


def test_the_memory_of_a_jacobian_is_bounded():
    def wide(g, x):  # all rows of what is in between would take 640 MB
        return g.mean(g.sin(g.broadcast_to(x, (500, 400))), 0)

    x = normal(400)
    tracemalloc.start()
    found, peak = tape.jacobian(wide, x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, np.diag(np.cos(x)))
    assert peak < 100e6


def test_a_closure_that_is_not_linear_has_rows_and_no_forward_derivative():
    def tall(g, x):
        return g.broadcast_to(5 * clip_gradient(g, x, 1), (20, 2))

    assert (tape.jacobian(tall, [1.0, 2.0]) == np.eye(2)).all()
    assert (tape.jacobian(tall, Graph(), [1.0, 2.0]).data == np.eye(2)).all()
    with pytest.raises(TypeError, match="'clip_gradient' has no forward derivative"):
        tape.jvp(tall, ([1.0, 2.0],), ([1.0, 0.0],))


def test_a_forward_derivative_that_is_constant_has_a_slope_of_zero():
    def tall(g, x):
        return normal(5, 2) @ x

    def both(g, x):
        return g.sum(tape.jacobian(tall)(g, x)) + g.sum(tape.jvp(tall, (x,), (np.ones(2),), g=g)[1])

    assert tape.grad(both)([1, 2]).tolist() == [0, 0]


@pytest.mark.parametrize("size", [3, 20])
def test_the_jacobian_of_a_function_with_a_state_is_that_of_its_first_run(size):
    scales = iter([2.0, 5.0])
    found = tape.jacobian(lambda g, x: x * next(scales), np.ones(size))
    assert found.tolist() == (2 * np.eye(size)).tolist()
