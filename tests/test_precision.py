"""Every op and loss in float32 against float64, on very large, very small and very long inputs.

The two get the same numbers. They must agree, in values and gradients, wherever float32 can hold
the result and a rounding of the inputs would not change it.
"""

import itertools

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.losses import table as losses
from tests.ops import table as ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*rounded to 0")

SINGLE = np.finfo(np.float32)
TOLERANCE = 1e-4  # of an array's largest entry
SCALES = 1e-25, 1e-20, 1e-6, 1e6, 1e20, 1e30
LONG, PROBE = 60_001, 121

# These multiply two inputs on the way, which float32 cannot do if both are extreme.
INNER_PRODUCTS = {"dot_product_attention", "rnn", "gru", "lstm"}
# These subtract terms near 1, so a result near 1e-6 is right only to within 1e-7 of those terms.
CANCELLING = {"mape", "gaussian_kl", "binary_cross_entropy"}


def results(function, arrays, dtype):
    """The values, and the gradients under a dy whose short period would make a sum drift."""
    g, xs = ops.graph(), [Tensor(x, dtype=dtype) for x in arrays]
    ys = function(g, *xs)
    if any(y.requires_grad for y in ys):
        dys = [np.tile([0.7, 0.3, 1.1, 0.9, 0.1], y.size // 5 + 1)[: y.size] for y in ys]
        shares = [g.vdot(y, dy.reshape(y.shape)) for y, dy in zip(ys, dys, strict=True)]
        g.backward(g.sum(g.stack(shares)))
    return [y.data for y in ys], [x.grad for x in xs]


def faults(function, arrays):
    """The values and gradients that float32 gets wrong."""
    arrays = [np.asarray(x, np.float32) for x in arrays]
    values, gradients = results(function, arrays, np.float64)
    if not all((abs(y) < SINGLE.max).all() for y in values):
        return []
    names = [f"y{i}" for i in range(len(values))] + [f"dx{i}" for i in range(len(gradients))]
    found = itertools.chain(*results(function, arrays, np.float32))
    wrong = {}
    for name, single, double in zip(names, found, values + gradients, strict=True):
        error, size = abs(single - double).max(), abs(double).max()
        if size < SINGLE.max and not error <= TOLERANCE * size + 100 * float(SINGLE.tiny):
            wrong[name] = error, double
    rng = np.random.default_rng(0)
    for _ in range(3 if wrong else 0):  # it may be the problem that is sensitive, and not the op
        nudged = [x * (1 + 1e-7 * rng.normal(size=x.shape) * (abs(x) != 1)) for x in arrays]
        moved = itertools.chain(*results(function, nudged, np.float64))
        for name, other in zip(names, moved, strict=True):
            if name in wrong and wrong[name][0] <= 10 * abs(other - wrong[name][1]).max():
                del wrong[name]
    return [f"{name} is off by {e:.0e} of {abs(y).max():.0e}" for name, (e, y) in wrong.items()]


def scaling_faults(name, function, arrays):
    """With each input scaled alone, and with all of them."""
    found = []
    for scale, chosen in itertools.product(SCALES, [*range(len(arrays)), "all"]):
        if (chosen == "all" and name in INNER_PRODUCTS) or (
            1e-7 < scale < 1e7 and name in CANCELLING
        ):
            continue
        scaled = [x * scale if chosen in (i, "all") else x for i, x in enumerate(arrays)]
        try:
            found += [f"{chosen} × {scale:.0e}: {fault}" for fault in faults(function, scaled)]
        except ValueError as error:  # out of its domain
            assert "must" in str(error)
    return found


def stretched(tree, size, length):
    """Arguments in which each axis of this size is repeated up to the length."""
    if isinstance(tree, dict):
        return {name: stretched(x, size, length) for name, x in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(stretched(x, size, length) for x in tree)
    for axis, n in enumerate(getattr(tree, "shape", ())):
        if n == size:
            tree = tree.take(np.arange(length) % size, axis)
    return tree


def lengthened(case, size, length):
    """The case as a function and its inputs, with ids and masks that are as long as those."""
    args, kwargs = stretched(case.arguments(*[ops.F() for _ in case.inputs]), size, length)
    return ops.Case(case.op, *args, **kwargs).run, stretched(case.arrays(), size, length)


def can_be_long(case, size):
    """Whether the op takes such inputs, and its memory then grows gently."""
    function, arrays = lengthened(case, size, PROBE)
    g = ops.graph()
    try:
        function(g, *map(Tensor, arrays))
    except (ValueError, IndexError):
        return False
    return all(x.size <= 8 * PROBE for entry in g for x in entry.inputs + entry.outputs)


@pytest.mark.parametrize("case", ops.DIFFERENTIABLE, ids=repr)
def test_an_op_on_large_and_small_inputs(case):
    assert scaling_faults(case.op, case.run, case.arrays()) == []


def sizes_to_lengthen(case):
    arguments = ops.leaves(case.arguments(*case.arrays()))
    sizes = sorted({size for x in arguments for size in getattr(x, "shape", ())})
    if case.op == "dot_product_attention":
        # At that width the scores are in the hundreds, and softmax magnifies their last bit.
        sizes.remove(arguments[0].shape[-1])
        if arguments[0].shape == arguments[1].shape:  # long queries on long keys take minutes
            sizes.remove(len(arguments[0]))
    return [size for size in sizes if can_be_long(case, size)]


# The shape that broadcast_to is given cannot be lengthened with its input, so it has its own test.
@pytest.mark.parametrize("op", sorted({case.op for case in ops.DIFFERENTIABLE} - {"broadcast_to"}))
def test_an_op_on_long_inputs(op):
    cases = [case for case in ops.DIFFERENTIABLE if case.op == op]
    found = [
        (case, size, faults(*lengthened(case, size, LONG)))
        for case in cases
        for size in sizes_to_lengthen(case)
    ]
    assert found, "none of its cases in the table can be made long"
    assert [(case, size, wrong) for case, size, wrong in found if wrong] == []


@pytest.mark.parametrize(("shape", "longer"), [((3,), (LONG, 3)), ((3, 1), (3, LONG))])
def test_a_long_broadcast(shape, longer):
    assert faults(lambda g, x: [g.broadcast_to(x, longer)], [np.ones(shape)]) == []


def loss_call(case, shape, **options):
    """A loss as a function and its inputs, which labels are not."""
    a, y = case.draw((3, 4))
    a, y = (stretched(stretched(x, 3, shape[0]), 4, shape[1]) for x in (a, y))
    labels = [y] if case.draw_target is losses.label else []
    return lambda g, *xs: [case(g, *xs, *labels, **options)], [a] if labels else [a, y]


@pytest.mark.parametrize("options", [{}, {"mask": [0.3, 0, 2], "weights": [1, 2, 0, 0.1]}])
@pytest.mark.parametrize("case", losses.CASES, ids=str)
def test_a_loss_on_large_and_small_inputs(case, options):
    assert scaling_faults(case.name, *loss_call(case, (3, 4), **options)) == []


@pytest.mark.parametrize("case", losses.CASES, ids=str)
def test_a_loss_on_long_inputs(case):
    assert faults(*loss_call(case, (LONG, 4), mask=np.full(LONG, 0.3))) == []
    assert faults(*loss_call(case, (3, LONG), weights=np.full(LONG, 0.3))) == []


def test_a_drifting_sum_and_an_overflow_would_be_noticed():
    def running_total(g, x):
        return [g.record("total", x.data.cumsum()[-1], (), None)]

    assert faults(running_total, [np.full(LONG, 0.1)])
    assert scaling_faults("norm", lambda g, x: [g.sqrt(g.vdot(x, x))], [np.array([3.0, 4.0])])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_tensor_that_very_many_ops_use_gets_as_exact_a_gradient_as_from_one(lazy):
    w, u, count = Tensor([1.0, 2.0]), Tensor([1.0, 2.0]), 30_000
    with Graph(lazy=lazy) as g:
        y, total = g.neg(u), 0
        for _ in range(count):
            total = total + (w - y)
        g.backward(total, [0.1, 0.3])
    for found in w.grad, u.grad, -y.grad:
        np.testing.assert_allclose(found, np.float32([0.1, 0.3]) * count, rtol=2e-6)


def test_so_does_one_in_a_compiled_function():
    w, u, count = Tensor([1.0, 2.0]), Tensor([1.0, 2.0]), 1100

    def loss(g):
        y, total = g.neg(u), 0
        for _ in range(count):
            total = total + (w - y)
        return g.vdot(total, [0.1, 0.3])

    tape.compile(loss, strict=True)()
    for found in w.grad, u.grad:
        np.testing.assert_allclose(found, np.float32([0.1, 0.3]) * count, rtol=2e-6)


def test_so_does_a_weight_of_a_compiled_cell():
    w, xs = Tensor([1.0, 2.0]), np.linspace(1, 2, 30_000, dtype=np.float32).reshape(-1, 1, 1)

    def cell(g, x, h):
        return h + w * x, h + w

    with Graph() as g:
        ys, h = nn.Recurrent(tape.compile(cell, strict=True))(g, xs, np.zeros((1, 2), np.float32))
        g.backward(g.vdot(h[0], [0.1, 0.3]) + g.sum(ys[7]))
    expected = np.array([0.1, 0.3]) * len(xs) + 7 + xs[7, 0]
    np.testing.assert_allclose(w.grad, expected, rtol=5e-6)


def test_so_does_the_argument_of_a_nested_derivative():
    def f(g, x):
        return sum(x * 0.1 for _ in range(1500)) * x

    x = Tensor(2.0)
    with Graph() as g:
        g.backward(slope := tape.grad(f)(g, x))
    np.testing.assert_allclose([slope.item(), x.grad], [600, 300], rtol=1e-5)
