"""Large arrays take other kernels than small ones. Each is held to NumPy, on every kind of axis."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, tracing

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
SHAPES = [(1100,), (70, 17), (3, 16, 33), (41, 15, 3), (2, 1, 600), (5, 4, 7, 9), (1500, 4, 3)]


def normal(shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run(fn, *arrays):
    """The result, the dy that it was given, and the gradients."""
    g, xs = Graph(), [Tensor(x) for x in arrays]
    y = fn(g, *xs)
    g.backward(y, dy := normal(y.shape, y.dtype, seed=1))
    held = [y.data, y.grad, *[x.data for x in xs], *[x.grad for x in xs]]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(held, 2))
    assert y.data.flags.c_contiguous
    return y.data, dy, *[x.grad for x in xs]


def close(ours, expected):
    tolerance = 1e-5 if ours.dtype == np.float32 else 1e-12
    assert ours.shape == np.shape(expected)
    assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def every_choice_of_axes():
    for shape in SHAPES:
        for count in range(len(shape) + 1):
            for axes in itertools.combinations(range(len(shape)), count):
                yield shape, axes


def _softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


# With these a step along the imaginary axis gives a derivative that is exact to rounding.
ALONG_AXES = {
    "sum": lambda x, axes: x.sum(axes),
    "mean": lambda x, axes: x.mean(axes),
    "max": lambda x, axes: x.max(axes),
    "logsumexp": lambda x, axes: np.log(np.exp(x).sum(axes)),
    "softmax": _softmax,
    "log_softmax": lambda x, axes: np.log(_softmax(x, axes)),
    "instance_norm": lambda x, axes: (
        (centred := x - x.mean(axes, keepdims=True))
        / np.sqrt((centred * centred).mean(axes, keepdims=True) + 0.1)
    ),
}


def require_same_function(fn, reference, *xs):
    y, dy, *dxs = run(fn, *xs)
    close(y, reference(*[x.astype(float) for x in xs]))
    for at, dx in enumerate(dxs):
        way, moved = normal(dx.shape, seed=2), [x.astype(complex) for x in xs]
        moved[at] += 1e-30j * way
        slope = np.sum(reference(*moved).imag * dy) * 1e30
        assert abs(np.sum(dx * way) - slope) <= 100 * np.finfo(dx.dtype).eps * (
            np.linalg.norm(dx) + np.linalg.norm(dy)
        )


@both_dtypes
@pytest.mark.parametrize("op", ALONG_AXES)
def test_along_any_axes(op, dtype):
    options = {"eps": 0.1} if op == "instance_norm" else {}
    for shape, axes in every_choice_of_axes():
        require_same_function(
            lambda g, x, axes=axes: getattr(g, op)(x, axes, **options),
            lambda x, axes=axes: ALONG_AXES[op](x, axes),
            normal(shape, dtype),
        )


@both_dtypes
def test_running_sums_along_any_axis(dtype):
    for shape in SHAPES:
        for axis in range(len(shape)):
            require_same_function(
                lambda g, x, axis=axis: g.cumsum(x, axis),
                lambda x, axis=axis: x.cumsum(axis),
                normal(shape, dtype),
            )


@both_dtypes
@pytest.mark.parametrize("op", ["max", "softmax", "log_softmax", "logsumexp", "instance_norm"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_and_infinities_are_treated_as_the_composed_twin_treats_them(op, axis, dtype):
    x = normal((37, 37), dtype).round()
    x[1], x[2, 5], x[3, 36], x[4, ::2], x[5, [3, 20]] = -np.inf, np.inf, np.nan, -np.inf, np.nan
    x[6], x[6, 9] = -np.inf, np.nan
    x = x if axis else x.T.copy()
    y, dy, dx = run(lambda g, x: getattr(g, op)(x, axis), x)

    def loss(g, x):
        results.append(getattr(g, op)(x, axis))
        return g.vdot(results[0], dy)

    results = []
    close(dx, tape.grad(loss)(Graph(), Tensor(x)).data)
    close(y, results[0].outer.data)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "size"), [("f", 1e37), ("f", 1e-30), ("d", 1e300), ("d", 1e-300)]
)
def test_a_norm_is_right_at_any_scale(dtype, size, axis):
    x = normal((35, 35))
    expected = (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)
    close(Graph().instance_norm((x * size).astype(dtype), axis, eps=0).data, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f", 1e-7), ("d", 1e-13)])
def test_a_long_sum_does_not_drift(dtype, tolerance):
    x = np.full(2_000_000, 0.1, dtype)
    assert_allclose(Graph().mean(x).data, x[0], rtol=tolerance)


@both_dtypes
def test_a_formula_broadcasts_in_any_pattern(dtype):
    fused, whole = tracing.formula(lambda a, b, c: a - 2 * b + c), (2, 3, 2, 19)
    shapes = [*itertools.product(*[(1, n) for n in whole]), (), (19,), (2, 1), (0, 1, 1, 1, 1)]
    for first, second in itertools.product(shapes, repeat=2):
        a, b = normal(first, dtype), normal(second[::-1], dtype, seed=1).T
        close(fused(np.asarray(a), b, 0.5), a - 2 * b + 0.5)


@both_dtypes
@pytest.mark.parametrize("shapes", [[(40, 33)] * 3, [(40, 1), (40, 33), ()], [(40, 33), (), (33,)]])
def test_where(shapes, dtype):
    first, a, b = normal(shapes[0], seed=3) > 0, *[normal(s, dtype, len(s)) for s in shapes[1:]]
    require_same_function(
        lambda g, a, b: g.where(first, a, b), lambda a, b: np.where(first, a, b), a, b
    )


def test_maxout_gives_a_tie_to_the_first():
    xs = normal((3, 50, 21), np.float32).round()
    xs[1:, 0, 0] = np.nan
    assert_array_equal(Graph().maxout(list(xs))[1], xs.argmax(0))
    y, dy, *dxs = run(lambda g, *xs: g.maxout(xs)[0], *xs)
    assert_array_equal(y, xs.max(0))
    assert_array_equal(dxs, [np.where(xs.argmax(0) == k, dy, 0) for k in range(3)])


@both_dtypes
@pytest.mark.parametrize("shape", [(131, 133), (35, 1, 17, 33), (9, 3, 40, 17), (2, 3, 4, 5, 150)])
def test_every_transposition(shape, dtype):
    x = normal(shape, dtype)
    for order in itertools.permutations(range(len(shape))):
        y, dy, dx = run(lambda g, x, order=order: g.transpose(x, order), x)
        assert_array_equal(y, x.transpose(order))
        assert_array_equal(dx.transpose(order), dy)


IDS, MASK, ALL = np.array([3, 0, 3, 19, 7] * 4), normal((20, 30, 40)) > 0, slice(None)
KEYS = [
    *[IDS, -IDS, IDS.reshape(4, 5), IDS.astype(np.uint8), IDS.tolist(), IDS[:0], np.array(3)],
    *[(ALL, IDS), (..., IDS), (..., IDS, ALL), (ALL, IDS, ...), (ALL, ..., ALL, IDS), (..., -IDS)],
    *[MASK, MASK[:, 0, 0], MASK[..., 0], (ALL, MASK[0]), (..., MASK[0, 0]), np.array(True), True],
    *[(IDS, IDS), (IDS, ALL, IDS), (IDS[:, None], IDS), (IDS, None), (None, IDS), (2, ALL, IDS)],
    *[(slice(None, None, -2), IDS), (MASK[:, 0, 0], 3), np.s_[::2], np.s_[..., 3:], (), ...],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_picking_and_putting(key):
    x = normal(MASK.shape)
    y, dy, dx = run(lambda g, x: g.index(x, key), x)
    np.add.at(expected := np.zeros_like(x), key, dy)
    assert_array_equal(y, x[key], strict=True)
    close(dx, expected)

    def put(x, values):
        x[key] = values
        return x

    require_same_function(lambda g, x, values: g.put(x, key, values), put, x, dy)


@pytest.mark.parametrize("key", [(ALL, IDS + 11), MASK[:, :29], (IDS, ALL, ALL, ALL), IDS / 1])
def test_a_bad_index_is_refused(key):
    with pytest.raises(IndexError, match="index"):
        Graph().index(normal(MASK.shape), key)


@pytest.mark.parametrize("n", [-8, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3.0, 8, 9])
def test_a_power_by_a_number_is_as_by_an_array(n):
    x = np.array([-np.inf, -2.5, -0.0, 0, 0.3, 7, np.inf, np.nan])[3 if n % 1 else 0 :]
    with np.errstate(all="ignore"):
        by_number = run(lambda g, x: g.power(x, n), x)
        by_array = run(lambda g, x: g.power(x, np.full(x.shape, float(n))), x)
    assert_allclose(by_number, by_array, rtol=1e-14)


@both_dtypes
@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_noise_is_numpys_for_the_same_seed(bits, dtype):
    g, rng = Graph(rng=np.random.Generator(bits(0))), np.random.Generator(bits(0))
    noisy = g.gaussian_noise(np.zeros((300, 200), dtype), std=0.3, mean=2)
    close(noisy.data, rng.normal(2, 0.3, (300, 200)))
    assert g.rng.random() == rng.random()


def test_one_hot_with_a_mask():
    labels, mask = np.arange(600).reshape(20, 30) % 7, MASK[..., 0]
    assert_array_equal(Graph().one_hot(labels, 7, mask).data, np.eye(7)[labels] * mask[..., None])


@both_dtypes
def test_a_product_broadcasts_along_any_axes(dtype):
    for shape, axes in every_choice_of_axes():
        x = normal((*shape[:-1], 4 * shape[-1]), dtype)
        require_same_function(Graph.mul, np.multiply, x, x.max(axes, keepdims=True))
        require_same_function(Graph.mul, np.multiply, x.max(axes, keepdims=True), x)


SHARED = {
    "add": lambda g, x, y: g.add(x, y),
    "add, broadcast": lambda g, x, y: g.add(x, g.index(y, 0)),
    "sub": lambda g, x, y: g.sub(g.index(x, (0, 0, 0)), y),
    "div": lambda g, x, y: g.div(x, g.exp(y)),
    "elementary": lambda g, x, y: g.sin(g.log1p(g.abs(x))) * g.cos(g.sqrt(g.power(y, 2) + 1)),
    "sum": lambda g, x, y: g.sum(x, 0) + g.mean(y) + g.sum(y, -1, True),
    "max": lambda g, x, y: g.max(x, 0) + g.min(y) + g.max(y, -1, True),
    "vdot": lambda g, x, y: g.vdot(x, y),
    "cumsum": lambda g, x, y: g.cumsum(x, 1) + g.cumsum(y, 0),
    "softmax": lambda g, x, y: g.softmax(x, 0) + g.log_softmax(y),
    "instance_norm": lambda g, x, y: g.instance_norm(x, 0) + g.instance_norm(y),
    "concat": lambda g, x, y: g.concat([g.concat([x, y, x], 0), g.concat([y, y, x], 0)], -1),
    "stack": lambda g, x, y: g.stack([g.stack([x, y]), g.stack([y, y])], 2),
    "pad": lambda g, x, y: g.pad(g.flip(x, 0), [(2, 0), (0, 0), (1, 3)], g.mean(y)),
    "slices": lambda g, x, y: x[1:] + y[:-1, ::-1],
    "lookup": lambda g, x, y: g.lookup(g.index(x, 0), np.arange(5000).reshape(2, -1) % 7),
    "take_along_axis": lambda g, x, y: g.take_along_axis(x, np.arange(x.size).reshape(x.shape) % 9),
    "stacks": lambda g, x, y: g.matmul(x, g.swapaxes(y, 1, 2)),
}  # fmt: skip


@pytest.mark.parametrize("function", SHARED.values(), ids=SHARED)
def test_an_op_that_threads_share_agrees_with_its_compiled_form(function, set_threads):
    def results(run):
        rng = np.random.default_rng(0)
        xs = [Tensor(rng.standard_normal((31, 107, 101))) for _ in range(2)]
        with Graph() as g:
            y = run(g, *xs)
        g.backward(y, rng.standard_normal(y.shape))
        return y.data, *[x.grad for x in xs]

    set_threads(1)
    expected = results(tape.compile(function, strict=True))
    set_threads(3)
    for found, wanted in zip(results(function), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)
