"""`grad`, `value_and_grad` and `jacobian`, against values worked by hand."""

import numpy as np
import pytest

import tape
from tape import Tensor


def rosenbrock(g, x):
    return g.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_the_value_is_a_float_and_the_gradient_an_array():
    value, slope = tape.value_and_grad(rosenbrock)(np.array([-1.0, 2.0]))
    assert (type(value), value) == (float, 104)
    assert (type(slope), slope.tolist()) == (np.ndarray, [396, 200])


def test_scipy_minimizes_with_them():
    optimize = pytest.importorskip("scipy.optimize")
    found = optimize.minimize(tape.value_and_grad(rosenbrock), np.zeros(4), jac=True)
    np.testing.assert_allclose(found.x, 1, atol=1e-5)
    found = optimize.root(lambda x: x**3 - [8, 27], [1, 1], jac=tape.jacobian(lambda g, x: x**3))
    np.testing.assert_allclose(found.x, [2, 3])


@pytest.mark.parametrize(
    ("x", "dtype"), [(3, float), ([3], float), (np.array([3]), float), (np.float32([3]), "f4")]
)
def test_only_float32_stays_float32(x, dtype):
    slope = tape.grad(lambda g, x: x * x)(x)
    assert (slope.dtype, slope.shape, slope.item()) == (dtype, np.shape(x), 6)


def test_argnums_picks_arguments_and_the_rest_pass_through():
    def model(g, a, ids, b, *, scale):
        return scale * g.sum(a[ids] * b)

    args = [1.0, 2.0], [1, 1], np.float32(3)
    assert tape.grad(model)(*args, scale=2).tolist() == [0, 12]
    db, da = tape.grad(model, argnums=(2, 0))(*args, scale=2)
    assert (db, da.tolist()) == (8, [0, 12])


def test_tensors_that_are_closed_over_are_constants():
    w = Tensor([1, 2])
    assert tape.grad(lambda g, x: g.vdot(w * w, x))([0, 0]).tolist() == [1, 4]
    assert (w._grad, w._reached, w.dtype) == (None, False, np.float32)


def test_the_identity_has_slope_one():
    assert tape.grad(lambda g, x: x)(5) == 1
    assert (tape.jacobian(lambda g, x: x, [5, 6]) == np.eye(2)).all()


def test_a_jacobian_has_the_axes_of_the_output_and_then_of_the_input():
    a, x = np.arange(6.0).reshape(2, 3), np.array([1.0, 2, 4])
    da, dx = tape.jacobian(lambda g, a, x: a @ x, a, x, argnums=(0, 1))
    assert (da == np.einsum("ij,k->ijk", np.eye(2), x)).all()
    assert (dx == a).all()


def test_dropout_is_off_unless_asked_for_and_then_the_rows_share_one_mask():
    def model(g, x):
        return g.broadcast_to(g.dropout(x, 0.5), (2, 30))

    x, rng = np.ones(30), np.random.default_rng(0)
    assert (tape.jacobian(model, x) == np.eye(30)).all()
    first, second = tape.jacobian(model, x, training=True, rng=rng)
    assert (first == second).all() and set(first.diagonal()) == {0, 2}
    assert (tape.jacobian(model, x, training=True, rng=rng)[0] != first).any()


@pytest.mark.parametrize("size", [3, 30])
def test_the_rows_of_a_function_with_its_own_generator_belong_together(size):
    rng = np.random.default_rng(0)
    found = tape.jacobian(lambda g, x: x * rng.random(), np.ones(size))
    assert (found == found[0, 0] * np.eye(size)).all() and found[0, 0] > 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tape.grad(lambda g, x: x * x)([1, 2]), ValueError, "tape.jacobian"),
        (lambda: tape.grad(lambda g, x: g.exp(x.data))(1), ValueError, "`.data`"),
        (lambda: tape.grad(lambda g, x: 1.0)(1), TypeError, "one Tensor"),
        (lambda: tape.grad(rosenbrock, 1)([1, 2]), TypeError, "argument 1"),
        (lambda: tape.grad(rosenbrock, (0, 0)), ValueError, "each once"),
        (lambda: tape.grad(3), TypeError, "must be a function"),
    ],
)
def test_a_bad_call_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
