"""The attention kernel against its composed twin, at sizes on either side of a block's."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor
from tape.kernels import workspace
from tape.ops.fused import attention as attending

STEPS = [1, 2, 7, 15, 16, 17, 33, 47, 63, 64, 65, 97, 130, 193]
WIDTHS = [1, 2, 5, 8, 16, 17, 32, 48, 50, 64, 81]
TOLERANCE = {np.float32: 2e-5, np.float64: 1e-12}
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def attend(g, q, k, v, bias=None, **options):
    return g.dot_product_attention(q, k, v, bias=bias, **options)


def results(arrays, dtype, function=attend, **options):
    g, xs = Graph(), [Tensor(x, dtype=dtype) for x in arrays]
    y = function(g, *xs, **options)
    g.backward(y, np.cos(np.arange(y.size)).reshape(y.shape))
    return [y.data, *[x.grad for x in xs]]


def twins(arrays, **options):
    with pytest.MonkeyPatch.context() as patch, np.errstate(invalid="ignore"):
        patch.setattr(attending, "_fused", lambda *args: attending._composed(*args)[0])
        return results(arrays, np.float64, **options)


def assert_close(found, expected, dtype, slack=1):
    for one, other in zip(found, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, dtype)
        size = np.abs(other[np.isfinite(other)]).max(initial=1)
        assert_allclose(one, other, rtol=0, atol=slack * TOLERANCE[dtype] * size)


def normal(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def problem(rng, queries=STEPS):
    """Inputs and options, with any layout and any broadcasting."""
    T, S, (D, E) = rng.choice(queries), rng.choice(STEPS), rng.choice(WIDTHS, 2)
    batch = rng.integers(1, 4, rng.integers(3))
    axis = rng.integers(len(batch) + 1)

    def some(shape):
        return np.where(rng.random(len(shape)) < 0.7, shape, 1)

    batches = [some(batch) for _ in range(3)]
    sizes = zip(batches, (T, S, S), (D, D, E), strict=True)
    arrays = normal(rng, *[(*np.insert(one, axis, n), width) for one, n, width in sizes])
    scores, options = [*np.maximum(*batches[:2]), T, S], {"time_axis": axis}
    if rng.random() < 0.5:
        arrays += normal(rng, some(scores)[rng.integers(len(scores) + 1) :])
        arrays[3][rng.random(arrays[3].shape) < 0.1] = -np.inf
    if rng.random() < 0.5:
        options["mask"] = rng.random(some(scores)[rng.integers(2) :]) < rng.choice([0.05, 0.8])
    if rng.random() < 0.5:
        options |= {"causal": True, "offset": rng.choice([0, S - T, rng.integers(-T - 2, S + 2)])}
    if rng.random() < 0.3:
        options["scale"] = rng.choice([0, -0.3, 0.5])
    return arrays, options


@both_dtypes
@pytest.mark.parametrize("queries", [STEPS, [1]])
def test_the_kernel_matches_its_twin(queries, dtype):
    for seed in range(300):
        arrays, options = problem(np.random.default_rng(seed), queries)
        found, expected = results(arrays, dtype, **options), twins(arrays, **options)
        assert_close(found[:4], expected[:4], dtype)
        # The gradient of a broadcast bias may be a long sum that cancels to 0.
        assert_close(found[4:], expected[4:], dtype, slack=10)


@both_dtypes
def test_every_shape_of_a_last_block(dtype):
    rng = np.random.default_rng(0)
    for T, S, width in itertools.product([1, 9, 17, 25, 33, 49], [1, 2, 7, 65], [1, 7, 24, 48]):
        arrays = normal(rng, (T, width), (S, width), (S, width))
        assert_close(results(arrays, dtype), twins(arrays), dtype)


def test_compiled_it_gives_the_same_bits():
    for seed in range(16):
        arrays, options = problem(np.random.default_rng(seed), STEPS if seed < 12 else [1])
        masks = [options.pop("mask")] if "mask" in options else []

        def loss(g, xs, mask=None, options=options):
            return g.vdot(y := attend(g, *xs, mask=mask, **options), y)

        g, compiled = Graph(), tape.compile(loss, strict=True)
        plain, recorded = ([Tensor(x) for x in arrays] for _ in range(2))
        g.backward(loss(g, plain, *masks))
        compiled(recorded, *masks)
        for one, other in zip(plain, recorded, strict=True):
            assert_array_equal(one.grad, other.grad)


@both_dtypes
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 3e38])
def test_hidden_steps_change_no_bit(junk, dtype):
    rng = np.random.default_rng(0)
    for shape, offset in itertools.product([(2, 70, 90), (2, 1, 90), (70, 1), ()], [-3, 5, 90]):
        mask = rng.random(shape) < (0.02 if shape == (2, 70, 90) else 0.7)
        options = {"mask": mask, "causal": True, "offset": offset, "time_axis": 1}
        allowed = np.broadcast_to(mask & np.tri(70, 90, offset, bool), (2, 70, 90))
        q, k, v, bias = arrays = normal(rng, (2, 70, 5), (2, 90, 5), (2, 90, 3), (2, 70, 90))
        expected = results(arrays, dtype, **options)
        q[~allowed.any(2)] = k[~allowed.any(1)] = v[~allowed.any(1)] = bias[~allowed] = junk
        for one, other in zip(results(arrays, dtype, **options), expected, strict=True):
            assert np.isfinite(one).all()
            assert_array_equal(one, other)


@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
def test_steps_that_are_hidden_from_one_query_change_no_bit(junk):
    rng = np.random.default_rng(0)
    mask = (rng.random((3, 1, 90)) < 0.7) & [[[True]], [[True]], [[False]]]
    options = {"mask": mask, "causal": True, "offset": 80, "time_axis": 1}
    q, k, v, bias = arrays = normal(rng, (3, 1, 5), (3, 90, 5), (3, 90, 3), (3, 1, 90))
    expected, hidden = results(arrays, np.float32, **options), ~mask | (np.arange(90) > 80)
    q[2] = k[hidden[:, 0]] = v[hidden[:, 0]] = bias[hidden] = junk
    for one, other in zip(results(arrays, np.float32, **options), expected, strict=True):
        assert np.isfinite(one).all()
        assert_array_equal(one, other)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("junk", [np.nan, -np.inf, -1e38])
def test_one_query_gives_what_it_does_among_others(junk, position):
    arrays = normal(np.random.default_rng(0), (2, 2, 4), (30, 2, 4), (30, 2, 4))
    arrays[0] = abs(arrays[0]) * [1e-4, 30, 1e-4, 1e-4]
    arrays[1] *= [1e4, 0.01, 1e4, 1e4]
    arrays[position][0, 0, 1] = junk
    alone = results([arrays[0][:1], *arrays[1:]], np.float32)[0]
    assert_allclose(alone, results(arrays, np.float32)[0][:1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("position", range(3))
def test_a_nan_that_is_seen_spreads_as_in_the_twin_but_not_to_padding(position):
    arrays, real = normal(np.random.default_rng(0), *[(150, 2, 4)] * 3), np.arange(150) % 10 > 0
    arrays[position][141, 0, 1] = np.nan
    options = {"mask": real & real[:, None], "causal": True}
    y, *gradients = results(arrays, np.float64, **options)
    assert_close([y], twins(arrays, **options)[:1], np.float64)
    assert np.isnan(gradients[0][141, 0]).all()
    assert not any(dx[~real].any() or np.isnan(dx[:, 1]).any() for dx in gradients)


@both_dtypes
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_may_be_too_large_for_the_dtype(sign, dtype):
    large = float(np.finfo(dtype).max) ** 0.8
    q, k = np.full((1, 4), sign * large), np.outer([1, 3, 2], np.full(4, large))
    y, dq, dk, dv = results([q, k, [[10], [20], [30]]], dtype)
    assert y.item() == (20 if sign > 0 else 10)
    assert dv.ravel().tolist() == ([0, 1, 0] if sign > 0 else [1, 0, 0])
    assert not dq.any()
    assert not dk.any()


def test_a_score_that_is_too_large_leaves_the_others_exact():
    q, k, v, bias = arrays = normal(np.random.default_rng(0), (5, 3), (70, 3), (70, 2), (5, 70))
    q[0], k[9] = 1e25, -1e25
    q[1:] = abs(q[1:])
    assert_close(results(arrays, np.float32), twins([q, k, v, bias]), np.float32)


def test_the_mean_of_large_values_does_not_overflow():
    v = np.full((100, 1), 3e38, np.float32)
    assert_allclose(Graph().dot_product_attention([[0]], v * 0, v).data, 3e38, rtol=1e-5)


def test_the_lowest_finite_bias_is_not_a_mask():
    bias = np.full(2, np.finfo(np.float32).min)
    assert Graph().dot_product_attention([[1]], [[0], [0]], [[1], [3]], bias=bias).item() == 2


@pytest.mark.parametrize("length", [65_000, 1_000_000])
@pytest.mark.parametrize("long", ["queries", "keys", "keys of one query"])
def test_long_sums_do_not_drift(long, length):
    T, S = (length, 3) if long == "queries" else (3 if long == "keys" else 1, length)
    arrays = [np.resize(np.float32([0.1, 0.7, 0.3]), (n, 1)) for n in (T, S, S)]

    def mean(g, *xs):
        return g.mean(attend(g, *xs))

    found = results(arrays, np.float32, mean)
    for single, double in zip(found, twins(arrays, function=mean), strict=True):
        assert single.dtype == np.float32
        assert_allclose(single, double, atol=5e-5 * abs(double).max())


def test_threads_change_no_bit_but_the_rounding_of_a_shared_bias(set_threads):
    arrays = normal(np.random.default_rng(0), *[(130, 5, 2, 32)] * 3, (2, 130, 130))
    set_threads(1)
    alone = results(arrays, np.float32, causal=True)
    set_threads(3)
    split, again = (results(arrays, np.float32, causal=True) for _ in range(2))
    assert_array_equal(split[:4], alone[:4])
    assert_array_equal(split[4], again[4])
    assert_close(split[4:], alone[4:], np.float32)


@pytest.mark.parametrize("compiles", [False, True])
def test_memory_is_linear_in_the_length(compiles, set_threads):
    def loss(g, x, bias, mask):
        return g.mean(attend(g, x, x, x, bias, mask=mask, causal=True))

    def peak(T):
        x, bias = map(Tensor, normal(np.random.default_rng(0), (T, 2, 8), (T,)))
        g, mask = Graph(), np.arange(T) % 7 > 0
        workspace.release()
        tracemalloc.start()
        try:
            tape.compile(loss)(x, bias, mask) if compiles else g.backward(loss(g, x, bias, mask))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    set_threads(1)
    peak(100)  # compiling is not part of the peak
    short, long = peak(1024), peak(4096)
    assert long < 4.5 * short
    assert long < 4096 * 4096 / 2  # not even a byte for each score
