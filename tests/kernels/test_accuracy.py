"""Our own exp and its kin, in units in the last place (ulp), against wider arithmetic."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tape
from tape import Graph, Tensor

# The true function, and the most ulp that ours may be from it.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "tanh": (np.tanh, 4),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 4),
    "softplus": (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), 5),
    "erf": (lambda x: np.vectorize(math.erf)(x.astype(float)).astype(x.dtype), 4),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 2),
}


def whole_range(dtype):
    """Bit patterns spread over every exponent, and dense points wherever a result changes."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(200_000 * info.bits // 8), dtype)
    limits = np.log(np.array([info.max, info.tiny, info.smallest_subnormal]))
    neighbours = limits[:, None] + np.arange(-50, 51) * np.spacing(limits)[:, None]
    dense = [rng.uniform(-reach, reach, 50_000) for reach in (1, 20, -1.1 * limits[2])]
    ends = [0, info.max, info.tiny, info.smallest_subnormal]
    x = np.concatenate([patterns[np.isfinite(patterns)], neighbours.ravel(), *dense, ends])
    return np.concatenate([x, -x]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_results_are_within_a_few_ulp_over_the_whole_range(op, dtype):
    function, bound = FUNCTIONS[op]
    wider = np.float64 if dtype == np.float32 else np.longdouble
    if np.finfo(wider).eps >= np.finfo(dtype).eps:
        bound += 2  # this platform has nothing wider, so the reference is rounded too
    x = whole_range(dtype)
    y = getattr(Graph(), op)(x).data
    with np.errstate(all="ignore"):
        true = function(x.astype(wider))
        rounded = true.astype(dtype)
        finite = np.isfinite(rounded)
        ulps = abs(y - true)[finite] / np.spacing(abs(rounded[finite]))
    assert_array_equal(y[~finite], rounded[~finite])
    assert ulps.max() <= bound, f"at {x[finite][ulps.argmax()]!r}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_nan_and_infinities_pass_through_every_lane_and_touch_no_other(op, dtype):
    apply = getattr(Graph(), op)
    for special in (np.nan, np.inf, -np.inf):
        expected = FUNCTIONS[op][0](dtype(special))
        for position in range(37):
            x = np.full(37, 0.5, dtype)
            x[position] = special
            assert_array_equal(apply(x).data, np.where(x == 0.5, apply(dtype(0.5)).data, expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ["log", "log1p", "expm1"])
def test_the_machines_own_functions_are_within_a_few_ulp_of_numpys(op, dtype):
    x = np.concatenate([whole_range(dtype), np.array([np.nan, np.inf, -np.inf, 1, -1], dtype)])
    y = tape.compile(getattr(Graph, op), backward=False)(x).data
    with np.errstate(all="ignore"):
        true = getattr(np, op)(x)
        finite = np.isfinite(true)
        assert_array_equal(y[~finite], true[~finite])
        assert (abs(y - true) / np.spacing(abs(true)))[finite].max() <= 6


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_gelu_keeps_its_relative_accuracy_far_into_the_left_tail(dtype, tolerance):
    x = np.linspace(-12, 12, 4001).astype(dtype)
    true = [one * math.erfc(-one / math.sqrt(2)) / 2 for one in x.tolist()]
    np.testing.assert_allclose(Graph().gelu(x).data, true, rtol=tolerance)


def test_tanh_is_odd_and_never_leaves_its_range():
    x = whole_range(np.float32)
    y = Graph().tanh(x).data
    assert_array_equal(np.signbit(y), np.signbit(x))
    assert_array_equal(y, -Graph().tanh(-x).data)
    assert abs(y).max() == 1


@pytest.mark.parametrize("op", ["rnn", "gru", "lstm"])
def test_fading_states_and_gradients_never_become_denormal(op):
    """Denormals would make late training many times slower."""
    gates = {"rnn": 1, "gru": 3, "lstm": 4}[op]
    x, h, g = Tensor(np.zeros((400, 1), np.float32)), np.ones(1), Graph()
    weights = np.ones((gates, 1)), np.full((gates, 1), 0.25)
    y, _ = getattr(g, op)(x, *weights, state=(h, h) if op == "lstm" else h)
    g.backward(g.index(y, -1))
    for values in (y.data, x.grad):
        assert values.min() == 0
        assert abs(values[values != 0]).min() >= np.finfo(np.float32).tiny
