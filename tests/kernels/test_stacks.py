"""Products of stacks give NumPy's result, for any sizes and strides, in Python and in a plan."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tape
from tape.kernels import stacks

SIZES = 1, 1, 2, 5, 8, 15, 16, 17, 33, 50, 70, 135, 300


def laid_out(rng, shape, dtype):
    """Small whole numbers, with the axes in any order, and with NaN in any gaps between them."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 1, 2, -1], len(shape))
    order = order if rng.random() < 0.6 else np.arange(len(shape))
    room = [
        abs(step) * shape[axis] + rng.integers(2) for axis, step in zip(order, steps, strict=True)
    ]
    x = np.full(room, np.nan, dtype)[tuple(slice(None, None, step) for step in steps)]
    x = x[tuple(slice(shape[axis]) for axis in order)].transpose(np.argsort(order))
    x[...] = rng.integers(-4, 5, shape)
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_sizes_and_strides(dtype):
    rng = np.random.default_rng(0)
    for _ in range(600):
        (m, k, n), stack = rng.choice(SIZES, 3), rng.integers(1, 4, rng.integers(1, 4))
        a, b = (
            laid_out(rng, (*np.where(rng.random(len(stack)) < 0.2, 1, stack)[skip:], *shape), dtype)
            for shape, skip in zip(
                [(m, k), (k, n)], rng.permutation([0, rng.integers(2)]), strict=True
            )
        )
        assert_array_equal(stacks.product(a, b, None), a @ b, strict=True)


def test_an_infinity_reaches_only_its_own_row_or_column():
    a, b = np.ones((2, 3, 1, 21), np.float32), np.ones((2, 3, 5, 21), np.float32).swapaxes(2, 3)
    a[0, 1, 0, 0] = b[1, 1, 0, 3] = np.inf
    for left in a, a.repeat(7, 2):
        for right in b, b.copy():
            assert_array_equal(
                stacks.product(left, right, None), np.einsum("...ik,...kj", left, right)
            )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 7, 20), (3, 9, 20)),
        ((3, 1, 20), (3, 9, 20)),
        ((3, 7, 20), (1, 1, 20)),
        ((2, 1, 3, 7, 20), (1, 4, 1, 9, 20)),
        ((40, 100, 100), (40, 100, 100)),
    ],
)
def test_a_plan_multiplies_stacks(a, b):
    rng = np.random.default_rng(0)
    a, b = (tape.Tensor(rng.integers(-2, 3, shape), dtype=np.float32) for shape in (a, b))

    def loss(g):
        y = g.matmul(g.flip(a, 0), g.swapaxes(b, -1, -2))
        return g.sum(g.mul(y, y)), y

    expected = a.data[::-1] @ b.data.swapaxes(-1, -2)
    assert_array_equal(tape.compile(loss, strict=True)()[1].data, expected)
    for x, dx in (
        (a, (2 * expected @ b.data)[::-1]),
        (b, 2 * expected.swapaxes(-1, -2) @ a.data[::-1]),
    ):
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        assert_array_equal(x.grad, dx.sum(axes, keepdims=True))


def test_a_cell_that_multiplies_stacks_runs_in_a_loop_on_threads(set_threads):
    rng = np.random.default_rng(0)
    weight, xs = rng.standard_normal((48, 48)) / 9, rng.standard_normal((6, 64, 48, 48)) / 7

    def cell(g, x, h):
        y = g.tanh(g.matmul(g.swapaxes(x, 1, 2), h) + g.matmul(x, w))
        return y, y

    set_threads(3)
    w, h = tape.Tensor(weight), np.zeros(xs.shape[1:])
    ys, _ = tape.nn.Recurrent(tape.compile(cell))(tape.Graph(), xs, h)
    for x, y in zip(xs, ys.data, strict=True):
        h = np.tanh(x.swapaxes(1, 2) @ h + x @ weight)
        np.testing.assert_allclose(y, h, atol=1e-12)
