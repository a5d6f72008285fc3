"""What every op promises, for each case in the table."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, ops
from tests.ops.table import CASES, DIFFERENTIABLE, graph, leaves

every_case = pytest.mark.parametrize("case", CASES, ids=repr)
every_gradient = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
DTYPES = np.float32, np.float64
TOLERANCE = {np.float32: {"rtol": 2e-5, "atol": 5e-6}, np.float64: {"rtol": 1e-11, "atol": 1e-12}}


def random_dys(ys):
    """A plain sum would hide a rule that ignores dy."""
    rng = np.random.default_rng(1)
    return [np.array(rng.normal(size=y.shape), np.float32) for y in ys]


def backward(g, ys):
    g.backward(g.sum(g.stack([g.vdot(y, dy) for y, dy in zip(ys, random_dys(ys), strict=True)])))


def gradients(case, xs):
    g = graph()
    backward(g, case.run(g, *xs))
    return [x.grad.copy() for x in xs if isinstance(x, Tensor)]


def tensors(case, dtype=np.float64):
    return [Tensor(x) for x in case.arrays(dtype)]


def assert_all_close(found, expected, dtype=np.float64):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert_allclose(one, other, equal_nan=False, **TOLERANCE[dtype])


def test_every_op_is_in_the_table_and_on_the_graph():
    assert {case.op for case in CASES} == set(ops.__all__)
    for name in ops.__all__:
        assert getattr(Graph, name) is getattr(ops, name)
        assert ">>>" in getattr(ops, name).__doc__


@every_case
def test_values_match_numpy_in_both_dtypes(case):
    for dtype in DTYPES if case.inputs else [np.float32]:
        xs = tensors(case, dtype)
        ys = case.run(graph(), *xs)
        assert all(type(y.data) is np.ndarray and y.dtype == dtype for y in ys)
        assert_all_close([y.data for y in ys], case.reference(*xs), dtype)


@every_gradient
def test_gradients_match_finite_differences_of_the_reference(case):
    xs, step = case.arrays(), 1e-6
    dys = random_dys(case.reference(*xs))

    def moved(x, at, by):
        changed = x.copy()
        changed[at] += by
        values = [changed if one is x else one for one in xs]
        return sum(np.vdot(y, dy) for y, dy in zip(case.reference(*values), dys, strict=True))

    for x, dx in zip(xs, gradients(case, tensors(case)), strict=True):
        slopes = [
            (moved(x, at, step) - moved(x, at, -step)) / 2 / step for at in np.ndindex(x.shape)
        ]
        assert_allclose(dx.ravel(), slopes, rtol=1e-6, atol=1e-7)


@every_gradient
def test_gradcheck_passes(case):
    tape.gradcheck(case.run, *case.arrays())


@every_gradient
def test_float32_gradients_match_float64(case):
    single = gradients(case, tensors(case, np.float32))
    assert all(dx.dtype == np.float32 for dx in single)
    assert_all_close(single, gradients(case, tensors(case)), np.float32)


def _gapped(x):
    wide = np.ones((*x.shape, 3), x.dtype)
    wide[..., 1] = x
    return wide[..., 1]


def _reversed(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x.copy()


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@every_gradient
def test_any_strides_and_read_only_arrays_give_the_same(case):
    expected = gradients(case, tensors(case))
    for layout in (_gapped, _reversed, _read_only, lambda x: x.copy("F")):
        xs, g = tensors(case), graph()
        for x in xs:
            x.data = layout(x.data)
        args, kwargs = case.arguments(*xs)
        args = [layout(one) if isinstance(one, np.ndarray) else one for one in args]
        kwargs = {
            k: layout(one) if isinstance(one, np.ndarray) else one for k, one in kwargs.items()
        }
        ys = case.call(g, args, kwargs)
        assert_all_close([y.data for y in ys], case.reference(*xs))
        backward(g, ys)
        assert_all_close([x.grad for x in xs], expected)
        constants = [layout(x) for x in case.arrays()]
        assert_all_close([y.data for y in case.run(graph(), *constants)], case.reference(*xs))


@every_gradient
def test_gradients_are_added_and_never_assigned(case):
    xs = tensors(case)
    once = gradients(case, xs)
    assert_all_close(gradients(case, xs), [2 * dx for dx in once])


@every_gradient
def test_gradients_flow_on_through_inputs_that_are_results(case):
    xs, g = tensors(case), graph()
    halves = [g.mul(x, 0.5) for x in xs]
    backward(g, case.run(g, *[g.transpose(g.transpose(g.add(x, x))) for x in halves]))
    assert_all_close([x.grad for x in xs], gradients(case, tensors(case)))


@every_gradient
def test_a_frozen_input_gets_no_gradient_and_changes_no_other(case):
    expected = gradients(case, tensors(case))
    for position, dx in enumerate(expected):
        xs = [Tensor(x, requires_grad=i == position) for i, x in enumerate(case.arrays())]
        found = gradients(case, xs)
        assert_all_close([found.pop(position)], [dx])
        assert not any(other.any() for other in found)


@every_gradient
def test_constants_take_the_dtype_of_the_tensor(case):
    for dtype, other in (DTYPES, DTYPES[::-1]):
        for position, x in enumerate(tensors(case, dtype)):
            xs = case.arrays(other)
            xs[position] = x
            ys = case.run(graph(), *xs)
            assert all(y.dtype == dtype for y in ys)
            assert_all_close([y.data for y in ys], case.reference(*xs), dtype)


@every_gradient
def test_callers_may_reuse_their_buffers_before_backward(case):
    for position, dx in enumerate(gradients(case, tensors(case))):
        xs, g = case.arrays(), graph()
        xs[position] = x = Tensor(xs[position])
        arguments = case.arguments(*xs)
        ys = case.call(g, *arguments)
        for buffer in leaves(arguments):
            if isinstance(buffer, np.ndarray):
                buffer[...] = np.nan if buffer.dtype.kind == "f" else 0
        backward(g, ys)
        assert_all_close([x.grad], [dx])


@every_gradient
def test_nothing_is_changed_and_no_memory_is_shared(case):
    xs, g = tensors(case), graph()
    arguments = case.arguments(*xs)
    ys = case.call(g, *arguments)
    backward(g, ys)
    for now, before in zip(leaves(arguments), leaves(case.arguments(*case.arrays())), strict=True):
        assert_array_equal(now.data if isinstance(now, Tensor) else now, before)
    assert_all_close([y.data for y in ys], case.reference(*xs))
    assert_all_close([y.grad for y in ys], random_dys(ys))
    arrays = [array for one in (*xs, *ys) for array in (one.data, one.grad)]
    for i, array in enumerate(arrays):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:i])


@every_case
def test_without_recording_the_values_are_the_same_and_nothing_is_kept(case):
    xs, g = tensors(case), graph(record=False, training=True)
    # Compiling a kernel leaves the caller's frames to the collector, so other tensors go first.
    case.run(graph(record=False, training=True), *tensors(case))
    case.run(graph(), *tensors(case))
    ys = case.run(g, *xs)
    for y, recorded in zip(ys, case.run(graph(), *xs), strict=True):
        assert_array_equal(y.data, recorded.data)
        assert not y.requires_grad
    assert len(g) == 0
    alive = [weakref.ref(x) for x in xs]
    del xs
    if case.op in ("sigmoid", "softmax"):  # probabilities hold their logits, for a loss
        del ys, y, recorded
    assert not any(x() is not None for x in alive)


@every_case
def test_constants_alone_give_a_constant(case):
    g = graph()
    assert not any(y.requires_grad for y in case.run(g, *case.arrays()))
    assert len(g) == 0


@pytest.mark.parametrize("case", [case for case in CASES if case.inputs], ids=repr)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_goes_wherever_the_formula_takes_it(case):
    for dtype in DTYPES:
        for position in range(len(case.inputs)):
            xs = case.arrays(dtype)
            xs[position].flat[0] = np.nan
            ys = case.run(graph(), *map(Tensor, xs))
            for y, expected in zip(ys, case.reference(*xs), strict=True):
                assert_array_equal(np.isnan(y.data), np.isnan(expected))
