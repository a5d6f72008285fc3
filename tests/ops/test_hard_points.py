"""Where the textbook formulas of norm, std, prod, cumprod, sort and lgamma break down."""

import itertools
import math
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, ops
from tests.ways import every_way, value_and_gradient

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@every_way
@both_dtypes
@pytest.mark.parametrize(
    ("op", "flat"), [("norm", 0), ("std", 0), ("std", 0.1), ("std", -1e30 / 3)]
)
def test_a_norm_or_deviation_of_zero_has_no_gradient(way, dtype, op, flat):
    x = [[flat] * 3, [2, -3, 1]]
    y, dx = value_and_gradient(way, lambda g, x: getattr(g, op)(x, 1), x, dtype=dtype)
    size = math.sqrt(14 if op == "norm" else 14 / 3)
    assert_allclose(y, [0, size], rtol=1e-6)
    assert_allclose(dx, [[0, 0, 0], np.multiply(x[1], size / 14)], rtol=1e-6)


@both_dtypes
@pytest.mark.parametrize(("op", "flat"), [("norm", 0), ("std", 0.1)])
def test_and_its_hessian_is_zero_and_spoils_no_other_row(dtype, op, flat):
    x = np.array([[flat] * 3, [2, -3, 1]], dtype)
    hessian = tape.hessian(lambda g, x: g.sum(g.exp(getattr(g, op)(x, 1))))
    found = hessian(x)
    assert not found[0].any() and not found[:, :, 0].any()
    assert_allclose(found[1, :, 1], hessian(x[1:])[0, :, 0], rtol=1e-6)


@every_way
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(np.float32, p) for p in (-140, -100, 125)] + [(np.float64, p) for p in (-1070, -600, 1021)],
)
def test_squares_neither_overflow_nor_vanish(way, dtype, power):
    unit = 2.0**power
    x = [[3 * unit, -4 * unit], [3, -4]]
    y, dx = value_and_gradient(way, lambda g, x: g.norm(x, -1), x, dtype=dtype)
    assert y.tolist() == [5 * unit, 5]
    assert_allclose(dx, [[0.6, -0.8]] * 2, rtol=1e-6)
    y, dx = value_and_gradient(way, lambda g, x: g.std(x, -1), np.multiply(x, 1.5), dtype=dtype)
    assert y.tolist() == [5.25 * unit, 5.25]
    assert_allclose(dx, [[0.5, -0.5]] * 2, rtol=1e-6)


def derivative_of_product(x, *by):
    """A product is linear in each factor, so a derivative leaves that factor out."""
    return np.prod(np.delete(x, by)) if len(set(by)) == len(by) and max(by) < len(x) else 0


@pytest.mark.parametrize("zeros", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_products_are_right_to_third_order_wherever_the_zeros_are(zeros):
    x, weights = np.where(zeros, 0, [2.0, -3, 0.5, 7]), [1.0, -2, 3, 5]
    for f, terms in [
        (lambda g, x: g.prod(x), [(1, x)]),
        (
            lambda g, x: g.vdot(g.cumprod(x, 0), weights),
            [(weights[t], x[: t + 1]) for t in range(4)],
        ),
    ]:
        for order in 1, 2, 3:
            expected = [
                sum(weight * derivative_of_product(factors, *by) for weight, factors in terms)
                for by in np.ndindex((4,) * order)
            ]
            if order == 1:
                for way in "plain", "lazy", "compiled":
                    assert_array_equal(value_and_gradient(way, f, x)[1], expected)
            f = tape.jacobian(f)
            assert_array_equal(f(x).ravel(), expected)


@every_way
def test_a_product_may_leave_the_range_of_float32_on_the_way(way):
    x = 2.0 ** np.array([[-100, -100, 100, 100], [100, 100, -100, -100]])
    y, dx = value_and_gradient(way, lambda g, x: g.prod(x, 1), x)
    assert y.tolist() == [1, 1]
    assert_array_equal(dx, 1 / x)


def untidy(*shape):
    return np.random.default_rng(0).choice([-np.inf, -1, -0.0, 0, 1, 2, np.inf, np.nan], shape)


@every_way
@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
def test_sort_keeps_ties_in_order_and_puts_nan_last(way, length):
    x, places = untidy(length, 3), np.arange(1.0, length + 1)[:, None]
    y, dx = value_and_gradient(way, lambda g, x: g.mul(g.sort(x, 0), places), x)
    assert_array_equal(y, np.sort(x, 0) * places)
    assert_array_equal(dx, 1 + np.argsort(np.argsort(x, 0, kind="stable"), 0))


@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
def test_so_does_an_exported_sort(length, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, path = untidy(20, length), str(tmp_path / "m.onnx")
    tape.onnx.export(lambda g, x: g.sort(x), np.zeros_like(x), path=path)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert_array_equal(y, np.sort(x))


@every_way
@both_dtypes
def test_lgamma_at_its_poles_and_zeros(way, dtype):
    x = [0, -1, -2, -1e30, -np.inf, np.inf, np.nan, 1, 2]
    y, dx = value_and_gradient(way, lambda g, x: g.lgamma(x), x, dtype=dtype)
    assert_array_equal(y, [*[np.inf] * 6, np.nan, 0, 0])
    slopes = [-np.inf, *[np.nan] * 4, np.inf, np.nan, -np.euler_gamma, 1 - np.euler_gamma]
    assert_allclose(dx, slopes, rtol=1e-6)


def test_lgamma_is_accurate_everywhere():
    near_poles = [-n + side * 2.0**-k for n in (1, 2, 50) for side in (1, -1) for k in (10, 40)]
    spread = np.geomspace(1e-300, 1e300, 601)
    x = np.concatenate([np.linspace(-30, 30, 4001) + 1e-3, spread, -spread[:300], near_poles])
    expected = np.vectorize(math.lgamma)(x)
    assert_allclose(Graph().lgamma(x).data, expected, rtol=1e-14, atol=2e-14)


def test_lgammas_derivatives_have_their_known_values():
    zeta_3, half = 1.2020569031595942, -np.euler_gamma - 2 * math.log(2)
    known = {
        1.0: [-np.euler_gamma, math.pi**2 / 6, -2 * zeta_3],
        0.5: [half, math.pi**2 / 2, -14 * zeta_3],
        -0.5: [half + 2, math.pi**2 / 2 + 4, 16 - 14 * zeta_3],
        1e100: [math.log(1e100), 1e-100, -1e-200],
    }
    for x, derivatives in known.items():
        f = ops.lgamma
        for expected in derivatives:
            f = tape.grad(f)
            assert f(np.float64(x)) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("widths", [0, 1, (7, 2), [(0, 0), (4, 1), (0, 3)]])
def test_pad_fills_as_numpy_does_and_counts_each_copy(mode, widths):
    x = np.arange(6).reshape(2, 1, 3)
    y, dx = value_and_gradient("plain", lambda g, x: g.pad(x, widths, mode=mode), x)
    assert_array_equal(y, np.pad(x, widths, mode))
    assert_array_equal(dx.ravel(), np.bincount(np.pad(x, widths, mode).ravel()))


@pytest.mark.parametrize(
    ("shift", "axis"), [(0, 0), (-7, None), ((1, 2), None), (1, (0, 1)), ((1, 1), (1, 1)), (1, ())]
)
def test_roll_pairs_shifts_and_axes_as_numpy_does(shift, axis):
    x = np.arange(6.0).reshape(2, 3)
    assert_array_equal(Graph().roll(x, shift, axis).data, np.roll(x, shift, axis))


@every_way
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["prod", "norm", "cumprod", "sort", "roll"])
def test_an_empty_array_gives_what_it_does_in_numpy(way, op, axis):
    x, shift = np.ones((0, 3)), [1] * (op == "roll")
    y, dx = value_and_gradient(way, lambda g, x: getattr(g, op)(x, *shift, axis), x, dtype=float)
    assert_array_equal(y, getattr(np.linalg if op == "norm" else np, op)(x, *shift, axis=axis))
    assert dx.shape == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.std(x, 0, ddof=2), "std: ddof=2 must be below"),
        (lambda g, x: g.norm(x, 2), "norm: axis 2 is out of range"),
        (lambda g, x: g.prod(x, (0, 0)), "prod: .* names an axis twice"),
        (lambda g, x: g.cumprod(x, None), "cumprod: axis must be a whole number"),
        (lambda g, x: g.sort(1.0), "sort: axis -1 is out of range for 0 axes"),
        (lambda g, x: g.roll(x, 0.5), "roll: shift must be a whole number"),
        (lambda g, x: g.roll(x, (1, 2, 3), (0, 1)), "roll: give one shift, or one for each axis"),
        (lambda g, x: g.pad(x, 1, "edge"), "pad: .* write mode='edge'"),
        (lambda g, x: g.pad(x, 1, mode="replicate"), "pad: mode must be one of .*'edge'"),
        (lambda g, x: g.pad(x, 1, 5, mode="edge"), "pad: .* takes no value"),
        (lambda g, x: g.pad(x[:0], 1, mode="edge"), "pad: axis 0 .* has no entry"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Graph(), np.ones((2, 3)))


def test_a_tensor_has_min():
    x = Tensor([[3, 1], [0, 2]])
    with Graph() as g:
        g.backward((y := x.min(1, keepdims=True)).sum())
    assert (y.data.tolist(), x.grad.tolist()) == ([[1], [0]], [[0, 1], [1, 0]])


def test_the_package_holds_only_ops_and_its_own_files():
    others = {k: x for k, x in vars(ops).items() if k[0] != "_" and k not in ops.__all__}
    assert "checks" in others
    for name, x in others.items():
        assert isinstance(x, types.ModuleType) and x.__name__ == f"tape.ops.{name}"
