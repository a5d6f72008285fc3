"""Derivatives of derivatives: on a graph, through users' ops, and where they must be refused."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, nn
from tape.kernels.jit import kernel
from tape.sparse import SparseTensor

X = np.array([0.5, -1.5, 2.0])


def op_of(forward, slope):
    """A user's op, from its value and from a function of (x, y, dy) that gives dx."""

    def mine(g, x):
        (x,) = g.operands(x)
        y = forward(x.data)
        return g.record("mine", y, (x,), lambda dy: x.accumulate(slope(x.data, y, dy)))

    return mine


def hessian(op, x=X):
    return tape.hessian(lambda g, x: g.sum(op(g, x)))(x)


def test_derivatives_nest_to_any_depth_and_end_in_zero():
    function, found = (lambda g, x: x**3), []
    for _ in range(5):
        function = tape.grad(function)
        found.append(float(function(2.0)))
    assert found == [12, 12, 6, 0, 0]


def test_a_third_derivative_goes_through_fused_slopes():
    third = tape.grad(tape.grad(tape.grad(lambda g, x: g.tanh(x))))
    t = math.tanh(0.3)
    assert third(0.3) == pytest.approx(-2 * (1 - t * t) * (1 - 3 * t * t))


def test_inner_and_outer_arguments_are_not_confused():
    def outer(g, x):
        return x * tape.grad(lambda g, y: x + y)(g, x)

    assert tape.grad(outer)(1.0) == 1


def test_a_gradient_in_a_loss_reaches_its_argument_and_what_it_closes_over():
    w, x, g = Tensor(2.0), Tensor(3.0), Graph()
    scale = g.mul(w, w)
    dx = tape.grad(lambda g, x: scale * x * x)(g, x)
    assert (dx.item(), w.has_grad, x.has_grad) == (24, False, False)
    g.backward(dx)
    assert (w.grad, x.grad) == (24, 8)


def test_the_inner_pass_differentiates_by_the_argument_alone():
    w, g = Tensor(3.0), Graph()
    dw = tape.grad(lambda g, v: v * w * w)(g, w)
    g.backward(dw)
    assert (dw.item(), w.grad) == (9, 6)


def test_an_argument_may_be_nested_and_its_gradient_has_its_form():
    params = {"a": Tensor(2.0), "rest": (Tensor([1.0, 2.0]), [Tensor(7.0)])}

    def f(g, p):
        return p["a"] * g.sum(p["rest"][0])

    found = tape.grad(f)(Graph(), params)
    assert (found["a"].item(), found["rest"][1][0].item()) == (3, 0)
    assert tape.grad(f)(params)["rest"][0].tolist() == [2, 2]


def test_the_call_follows_the_graphs_mode_and_generator_unless_given_its_own():
    def f(g, x):
        return g.sum(g.dropout(x, 0.5))

    def mask(seed):
        return Graph(rng=np.random.default_rng(seed)).dropout(np.ones(20), 0.5).data.tolist()

    def on(function, **options):
        return function(Graph(rng=np.random.default_rng(0), **options), np.ones(20)).data.tolist()

    assert on(tape.grad(f)) == mask(0)
    assert on(tape.grad(f), training=False) == on(tape.grad(f, training=False)) == [1] * 20
    assert on(tape.grad(f, rng=np.random.default_rng(1))) == mask(1)
    assert on(tape.grad(f), record=False, training=True) == mask(0)


def test_float64_data_takes_a_float32_models_dtype():
    layer, g = nn.Linear(3, 1, rng=0), Graph()
    dx = tape.grad(lambda g, x: g.sum(layer(g, x)))(g, X)
    g.backward(g.sum(dx))
    assert_allclose(dx.data, layer.weight.data[0])
    assert layer.weight.grad.tolist() == [[1, 1, 1]]


def test_a_sparse_table_stays_sparse_under_an_inner_gradient():
    table, g = SparseTensor(np.ones((4, 1))), Graph()
    value, _ = tape.value_and_grad(lambda g, x: g.sum(g.lookup(table, [2]) * x))(g, 3.0)
    g.backward(value)
    assert table.nonzero_rows()[0].tolist() == [2]


def test_a_jacobian_and_a_jvp_on_a_graph_can_be_differentiated():
    x, g = Tensor([1.0, 2.0]), Graph()
    matrix = tape.jacobian(lambda g, x: x * x * x[0])(g, x)
    _, dy = tape.jvp(lambda g, x: x * x, (x,), ([1, 0],), g=g)
    assert matrix.data.tolist() == [[3, 0], [4, 4]]
    g.backward(g.add(g.sum(matrix), g.sum(dy)))
    assert x.grad.tolist() == [6 + 4 + 2, 4 + 2]


def test_a_function_may_branch_on_values():
    def f(g, x):
        return x**3 if x.item() > 0 and x > 1 else g.where(x < 0, x**2, x)

    assert [float(tape.grad(tape.grad(f))(x)) for x in (2.0, -1.0)] == [12, 2]


def test_an_ops_own_closure_is_the_truth_at_every_level():
    rounded = op_of(np.round, lambda x, y, dy: dy)
    assert tape.grad(tape.grad(lambda g, x: rounded(g, x) ** 2))(1.3) == 2


@pytest.mark.parametrize("cut", [Graph.stop_gradient, lambda g, x: x.data])
def test_stop_gradient_cuts_every_level(cut):
    assert tape.grad(tape.grad(lambda g, x: x * x * cut(g, x)))(3.0) == 6


def test_the_mixed_derivative_of_a_power_holds_at_an_exponent_of_zero():
    assert tape.hessian(lambda g, x: x[0] ** x[1])([2.0, 0.0])[0, 1] == 0.5


def test_a_closure_may_work_in_place_on_what_it_saved_and_on_grad():
    def surprise(g, z):
        (z,) = g.operands(z)
        p = np.exp(z.data) / np.exp(z.data).sum()

        def backward(dy):
            p[0] -= 1
            z.grad[:] += p * dy

        return g.record("surprise", -np.log(p[0]), (z,), backward)

    found = hessian(lambda g, z: surprise(g, z) ** 2)
    assert_allclose(found, hessian(lambda g, z: g.softmax_cross_entropy(z, 0) ** 2))


def test_an_op_that_looks_at_requires_grad_in_its_forward_pass_still_serves_the_outer_graph():
    def times(g, x, w):
        x, w = g.operands(x, w)
        wanted = w.requires_grad

        def backward(dy):
            x.accumulate(w.data * dy)
            if wanted:
                w.accumulate(x.data * dy)

        return g.record("times", x.data * w.data, (x, w), backward)

    w, g = Tensor(2.0), Graph()
    g.backward(tape.grad(lambda g, x: times(g, x, w) ** 2)(g, 3.0))
    assert w.grad == 24


def test_what_a_closure_writes_by_hand_to_a_weight_stays_out_of_its_outer_gradient():
    def times(g, x, w):
        x, w = g.operands(x, w)

        def backward(dy):
            x.grad += w.data * dy
            w.grad += x.data * dy

        return g.record("times", x.data * w.data, (x, w), backward)

    w, g = Tensor(2.0), Graph()
    g.backward(tape.grad(lambda g, x: times(g, x, w) ** 2)(g, 3.0))
    assert w.grad == 24


@pytest.mark.parametrize("spoils", ["a plain array", "a variable"])
def test_a_closure_that_spoils_what_it_saved_can_run_again(spoils):
    def square(g, x):
        (x,) = g.operands(x)
        cache, slope = {"scale": np.ones(3)}, x.data

        def backward(dy):
            nonlocal slope
            if spoils == "a variable":
                slope = slope * 2
            else:
                cache["scale"] *= 2
            x.accumulate(cache["scale"] * slope * dy)

        return g.record("square", x.data**2, (x,), backward)

    assert_allclose(hessian(lambda g, x: square(g, x) ** 2), np.diag(12 * X**2))


def test_a_closure_may_reuse_its_array_of_ids():
    def pairs(g, x):
        (x,) = g.operands(x)

        def backward(dy):
            ids = np.arange(2)
            for _ in range(2):
                x.accumulate(dy, at=ids)
                ids += 1

        return g.record("pairs", x.data[:2] + x.data[1:], (x,), backward)

    assert tape.grad(lambda g, x: g.sum(pairs(g, x)))(Graph(), X).data.tolist() == [1, 2, 1]


def test_what_an_op_keeps_between_calls_is_a_constant_to_later_ones():
    state = {"mean": 0.0}

    def scaled(g, x):
        (x,) = g.operands(x)
        scale = 1 + state["mean"]
        state["mean"] = 0.5 * state["mean"] + x.data.mean()
        return g.record("scaled", x.data * scale, (x,), lambda dy: x.accumulate(scale * dy))

    def f(g, x):
        return scaled(g, x) ** 2

    found = [float(tape.grad(tape.grad(f))(2.0)) for _ in range(2)]
    assert [*found, float(tape.grad(f)(2.0))] == [2, 2 * 3**2, 4 * 4**2]
    assert np.asarray(state["mean"]) == 3.5


@kernel
def doubling(x, y):
    for i in range(x.size):
        y[i] = 2 * x[i]


def doubled(x):
    doubling(x.ravel(), y := np.empty(x.size))
    return y.reshape(x.shape)


def into_plain_array(x, y, dy):
    dx = np.zeros(x.shape)
    dx[:] = 2 * x * dy
    return dx


def through_a_view(x, y, dy):
    dx = np.zeros_like(x)
    dx.reshape(-1, 1)[:, 0] = 2 * x * dy
    return dx


@pytest.mark.parametrize(
    ("forward", "slope", "call"),
    [
        (np.square, lambda x, y, dy: 2 * np.asarray(x) * dy, "np.asarray"),
        (np.square, into_plain_array, r"np.zeros_like\(x.data\)"),
        (np.square, through_a_view, "view"),
        (np.square, lambda x, y, dy: 2 * float(x[0]) * dy, "float"),
        (np.square, lambda x, y, dy: np.i0(x) * dy, "np.i0"),
        (np.square, lambda x, y, dy: np.nextafter(x, 0) * dy, "np.nextafter"),
        (np.square, lambda x, y, dy: doubled(x) * dy, "Numba"),
        (lambda x: np.array(x) ** 2, lambda x, y, dy: 2 * x * dy, "np.array"),
    ],
)
def test_an_op_that_cannot_be_traced_is_named_with_the_call(forward, slope, call):
    mine = op_of(forward, slope)
    assert tape.grad(lambda g, x: g.sum(mine(g, x)))(X).shape == X.shape
    with pytest.raises(TypeError, match=f"'mine'.*{call}.*test_higher_order.py, line"):
        hessian(mine)


def test_an_op_that_reads_its_input_as_a_number_is_refused():
    def sine(g, x):
        (x,) = g.operands(x)
        slope = math.cos(x)
        return g.record("sine", np.sin(x.data), (x,), lambda dy: x.accumulate(slope * dy))

    with pytest.raises(TypeError, match=r"'sine'.*float\(\)"):
        tape.grad(tape.grad(sine))(1.0)


@pytest.mark.parametrize("lists_w", [True, False])
def test_an_input_that_bypasses_the_tape_is_refused(lists_w):
    w = Tensor(2.0)

    def times(g, x):
        x, v = (*g.operands(x), w) if lists_w else g.operands(x, w)

        def backward(dy):
            x.accumulate(v.data * dy)
            v.accumulate(x.data * dy)

        return g.record("times", x.data * v.data, (x, v) if lists_w else (x,), backward)

    with pytest.raises(TypeError, match=r"'times'.*(g\.operands|did not list)"):
        tape.grad(times)(Graph(), 1.0)


def test_leaving_the_graph_out_of_an_inner_call_is_an_error():
    with pytest.raises(TypeError, match="graph first"):
        tape.grad(lambda g, x: x * tape.grad(lambda g, y: y * y)(x))(1.0)


def test_an_inner_call_on_arrays_is_refused_if_it_would_cut_off_the_outer_argument():
    with pytest.raises(TypeError, match="graph first"):
        tape.grad(lambda g, x: x * tape.grad(lambda g, y: x * y)(1.0))(2.0)


def test_an_inner_derivative_by_a_number_may_use_the_outer_argument():
    assert tape.grad(lambda g, x: x * tape.grad(lambda g, y: x * y)(g, 1.0))(3.0) == 6
    found = tape.grad(lambda g, x: x * tape.grad(lambda g, y: x * y * y)(g, 0.1))(3.0)
    assert found == pytest.approx(1.2, rel=1e-14)


@pytest.mark.parametrize("how", ["in place", "assigned", "popped"])
def test_an_op_that_is_an_object_may_change_what_it_saved(how):
    class Cube:
        def __call__(self, g, x):
            (self.x,) = g.operands(x)
            self.saved = 3 * self.x.data**2
            self.stack = [self.saved]
            return g.record("cube", self.x.data**3, (self.x,), self.backward)

        def backward(self, dy):
            if how == "in place":
                self.saved *= dy
            else:
                self.saved = (self.stack.pop() if how == "popped" else self.saved) * dy
            self.x.accumulate(self.saved)

    assert_allclose(hessian(lambda g, x: Cube()(g, x) ** 2), np.diag(30 * X**4))
    assert tape.hessian(lambda g, x: Cube()(g, x) ** 2)(2.0) == 480


def test_a_result_that_leaks_from_the_inner_graph_is_refused():
    leaked, g = [], Graph()
    tape.grad(lambda g, x: (leaked.append(x * x), x * x)[1])(g, Tensor(1.0))
    with pytest.raises(RuntimeError, match="another graph"):
        g.tanh(leaked[0])


@pytest.mark.parametrize("tangents", [([1.0],), ([1.0, 0.0], 2.0), 1.0])
def test_tangents_must_fit_the_primals(tangents):
    with pytest.raises((TypeError, ValueError), match="jvp"):
        tape.jvp(lambda g, x: x * x, ([1.0, 2.0],), tangents)
