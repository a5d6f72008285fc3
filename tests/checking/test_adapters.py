"""Gradients that were written for NumPy, PyTorch or JAX get the same verdicts as our ops."""

import numpy as np
import pytest

import tape
from tape import Graph, Tensor
from tape.checking import jax_op, numpy_op, torch_op
from tests.checking.custom import blamed, failure
from tests.checking.slips import SQUARE, WIDE, U, V


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def affine(x, w, b):
    return x @ w + b, (x, w)


def affine_backward(dy, cache):
    x, w = cache
    return dy @ w.T, x.T @ dy, dy.sum(0)


def test_neither_library_is_imported(fresh_python):
    script = "import sys, tape; tape.checking.torch_op; print({'torch', 'jax'} & set(sys.modules))"
    assert fresh_python(script) == "set()"


def test_a_numpy_pair_passes_to_second_order():
    report = tape.gradcheck(numpy_op(affine, affine_backward), WIDE, SQUARE, V, order=2)
    assert [row.name for row in report.rows] == ["x", "w", "b", "dy", "x", "w", "b"]


def test_a_numpy_slip_points_at_the_users_backward():
    def backward(dy, cache):
        return dy @ cache[1], *affine_backward(dy, cache)[1:]

    (finding,) = failure(numpy_op(affine, backward), WIDE, SQUARE, V).guilty
    assert finding.op == "affine" and "transpose is missing" in finding.message
    assert (finding.file, finding.line) == (__file__, backward.__code__.co_firstlineno)


@pytest.mark.parametrize("rest", [(), (None, None)])
def test_ids_and_settings_need_no_gradient(rest):
    def pick(x, ids, settings):
        return settings["scale"] * x[ids].sum(), (np.bincount(ids, minlength=4), settings["scale"])

    op = numpy_op(pick, lambda dy, cache: (dy * cache[0] * cache[1], *rest))
    assert tape.gradcheck(op, V, [1, 1, 3], {"scale": 2}).passed


def test_a_numpy_pair_may_have_several_results():
    op = numpy_op(lambda x: ((x, x * x), x), lambda dys, x: dys[0] + 2 * x * dys[1])
    assert tape.gradcheck(op, V).passed


def test_a_pair_of_another_form_is_explained():
    with pytest.raises(TypeError, match=r"must return a pair"):
        tape.gradcheck(numpy_op(np.tanh, np.tanh), V)
    assert "each of 3 inputs" in str(failure(numpy_op(affine, lambda dy, _: dy), WIDE, SQUARE, V))
    with pytest.raises(TypeError, match="numpy_op: takes a function"):
        numpy_op(affine, None)


def torch_cube(torch, gradient, wrap=lambda f: f):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            ctx.square = z * z
            return z**3

        @staticmethod
        @wrap
        def backward(ctx, dy):
            return gradient(*ctx.saved_tensors, ctx.square, dy)

    return Cube


def jax_cube(jax, gradient):
    @jax.custom_vjp
    def cube(z):
        return z**3

    cube.defvjp(lambda z: (z**3, z), lambda z, dy: (gradient(z, dy),))
    return cube


def test_a_right_torch_function_passes_to_second_order(torch):
    cube = torch_cube(torch, lambda z, _, dy: 3 * z * z * dy)
    report = tape.gradcheck(torch_op(cube.apply), V, order=2)
    assert [(row.name, row.status) for row in report.rows] == [(n, "ok") for n in ("z", "dy", "z")]


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (lambda z, _, dy: z * z * dy, "0.333333 times"),
        (lambda z, _, dy: None, "no gradient to its input (z)"),
        (lambda z, _, dy: dy.mul_(3 * z * z), "changes `dy`"),
        (lambda z, _, dy: (3 * z * z * dy).T, "transposed"),
    ],
)
def test_a_torch_slip_is_named(torch, gradient, cause):
    cube = torch_cube(torch, gradient)
    for fn in (cube.apply, lambda z: cube.apply(z)):
        (finding,) = failure(torch_op(fn), WIDE).guilty
        assert (finding.op, finding.file) == ("Cube", __file__) and cause in finding.message


def test_a_saved_intermediate_spoils_torchs_second_derivative(torch):
    op = torch_op(torch_cube(torch, lambda z, square, dy: 3 * square * dy).apply)
    assert tape.gradcheck(op, V).passed
    assert blamed(failure(op, V, order=2)) == [("Cube.backward", "missing")]


def test_a_backward_that_torch_cannot_differentiate_is_no_pass(torch):
    once = torch.autograd.function.once_differentiable
    for cube in (
        torch_cube(torch, lambda z, _, dy: 3 * z * z * dy, once),
        torch_cube(torch, lambda z, _, dy: torch.from_numpy((3 * z * z * dy).numpy())),
    ):
        assert tape.gradcheck(torch_op(cube.apply), V).passed
        with pytest.raises(TypeError, match="Cube has no second derivative"):
            tape.gradcheck(torch_op(cube.apply), V, order=2)


def test_torch_takes_ids_constants_modules_and_several_results(torch):
    loss = torch_op(torch.nn.functional.cross_entropy)
    assert tape.gradcheck(lambda g, x: loss(g, x, [0, 3], np.abs(U)), WIDE, order=2).passed
    assert tape.gradcheck(torch_op(torch.max), WIDE, 1, order=2).passed
    with torch.no_grad():
        assert tape.gradcheck(torch_op(torch.nn.Linear(4, 2).double()), WIDE).passed


@pytest.mark.parametrize("order", [1, 2])
def test_torch_code_may_take_float32_alone(torch, order):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    assert tape.gradcheck(torch_op(net), WIDE, order=order).passed
    half = torch_cube(torch, lambda z, _, dy: 1.5 * z * z * dy)
    assert failure(torch_op(lambda x: half.apply(net(x))), WIDE).guilty[0].kind == "factor"


@pytest.mark.parametrize("error", [ValueError, TypeError, AssertionError])
def test_float32_is_tried_whatever_the_words_of_the_refusal(torch, error):
    def sine(x):
        if x.dtype != torch.float32:
            raise error("single precision only")
        return x.sin()

    assert "works in float32" in str(tape.gradcheck(torch_op(sine), V))


def test_an_error_that_float32_does_not_cure_is_raised(torch):
    with pytest.raises(RuntimeError, match="in-place"):
        tape.gradcheck(torch_op(torch.relu_), V)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        tape.gradcheck(torch_op(torch.nn.Linear(3, 2)), WIDE)


def test_what_has_worked_in_float64_is_not_rounded_into_its_domain(torch):
    def arcsine(x):
        if (x > 1).any():
            raise ValueError("a double above 1")
        return x.asin()

    op = torch_op(arcsine)
    assert op(Graph(), np.array([0.5])).dtype == np.float64
    with pytest.raises(ValueError, match="above 1"):
        op(Graph(), np.array([1 + 1e-12]))


def test_the_context_is_no_input_whatever_it_is_called(torch):
    class Old(torch.autograd.Function):
        forward = staticmethod(lambda context, z: 2 * z)
        backward = staticmethod(lambda context, dy: 2 * dy)

    class New(torch.autograd.Function):
        forward = staticmethod(lambda z: 2 * z)
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda context, dy: 2 * dy)

    for rule in (Old, New):
        assert [row.name for row in tape.gradcheck(torch_op(rule.apply), V).rows] == ["z"]


def test_a_second_derivative_may_hold_an_input_constant(torch):
    op = torch_op(lambda x, w: (x * w) ** 2)
    assert tape.grad(tape.grad(lambda g, x: op(g, x, np.array(3.0))))(2.0) == 18


def test_inputs_may_be_the_librarys_own_arrays(torch, jax):
    x = torch.tensor(V, requires_grad=True)
    assert tape.gradcheck(torch_op(lambda x, ids: x[ids]), x, torch.tensor([1, 1])).passed
    assert x.grad is None
    assert tape.gradcheck(jax_op(jax.numpy.sin), jax.numpy.array(V)).passed


def test_nested_results_are_flattened(torch):
    assert tape.gradcheck(torch_op(torch.nn.LSTM(4, 2).double()), WIDE).passed


@pytest.mark.parametrize("seed", range(4))
def test_numpy_code_in_float32_passes_or_gets_its_cause(seed):
    def single(*arrays):
        return affine(*[x.astype(np.float32) for x in arrays])

    def untransposed(dy, cache):
        return dy @ cache[1], *affine_backward(dy, cache)[1:]

    assert tape.gradcheck(numpy_op(single, affine_backward), WIDE, SQUARE, V, seed=seed).passed
    report = failure(numpy_op(single, untransposed), WIDE, SQUARE, V, seed=seed)
    assert "transpose is missing" in report.guilty[0].message


def test_a_right_jax_rule_passes_and_leaves_its_precision_alone(jax):
    op = jax_op(jax_cube(jax, lambda z, dy: 3 * z * z * dy))
    assert {row.status for row in tape.gradcheck(op, V, order=2).rows} == {"ok"}
    assert tape.gradcheck(jax_op(lambda x, ids: (x[ids], x.argmax())), V, [1, 1]).passed
    assert jax.numpy.ones(1).dtype == np.float32


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (lambda z, dy: 3.001 * z * z * dy, "1.00033 times"),
        (lambda z, dy: (3 * z * z * dy).T, "transposed"),
    ],
)
def test_a_jax_slip_is_named(jax, gradient, cause):
    (finding,) = failure(jax_op(jax_cube(jax, gradient)), WIDE).guilty
    assert (finding.op, finding.file) == ("cube", __file__) and cause in finding.message


def test_jaxs_second_derivative_is_judged_or_refused(jax):
    cut = jax_cube(jax, lambda z, dy: 3 * z * jax.lax.stop_gradient(z) * dy)
    assert blamed(failure(jax_op(cut), V, order=2)) == [("cube.backward", "factor")]
    opaque = jax_cube(jax, lambda z, dy: jax.lax.nextafter(3 * z * z * dy, np.inf))
    with pytest.raises(TypeError, match="cube has no second derivative"):
        tape.gradcheck(jax_op(opaque), V, order=2)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_an_adapter_is_an_op_like_any_other(library):
    pytest.importorskip(library)
    if library == "numpy":
        op = numpy_op(lambda x: (x**3, x), lambda dy, x: 3 * x * x * dy)
    else:
        op = {"torch": torch_op, "jax": jax_op}[library](lambda x: x**3)
    g, x = Graph(), Tensor([1, 2])
    y = op(g, x)
    g.backward(g.sum(y))
    assert y.dtype == np.float32 and x.grad.tolist() == [3, 12]
    assert tape.grad(tape.grad(op))(2.0) == 12
    x.zero_grad()
    with pytest.warns(UserWarning, match="runs its Python"):
        tape.compile(lambda g: g.sum(op(g, x)))()
    assert x.grad.tolist() == [3, 12]


def test_a_modules_weights_are_checked_by_name_and_it_is_left_as_it_was(torch):
    nn = torch.nn
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.GRU(3, 2))
    net[0].bias.requires_grad = False
    net[0].weight.grad = torch.ones(3, 4)
    before = {name: x.clone() for name, x in net.state_dict().items()}
    parameters, state = list(net.parameters()), torch.get_rng_state()
    report = tape.gradcheck(torch_op(net), SQUARE)
    trained = [name for name, x in net.named_parameters() if x.requires_grad]
    assert [row.name for row in report.rows] == ["input", *trained]
    assert "float32" not in str(report)
    torch.testing.assert_close(dict(net.state_dict()), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    assert [x.grad is None for x in parameters] == [False] + [True] * (len(parameters) - 1)
    assert (net[0].weight.grad == 1).all() and torch.equal(torch.get_rng_state(), state)
    assert net.training and net(torch.ones(2, 4))[0].dtype == torch.float32


def test_a_wrong_gradient_for_a_modules_weight_is_found_also_inside_a_function(torch):
    cube = torch_cube(torch, lambda z, _, dy: 3.003 * z * z * dy)

    class Table(torch.nn.Embedding):
        def forward(self, ids):
            return cube.apply(self.weight)[ids]

    op = torch_op(Table(3, 2))
    for fn in (op, lambda g, ids: g.tanh(op(g, ids))):
        report = failure(fn, [0, 2, 2])
        assert [row.name for row in report.rows] == ["weight"]
        assert "1.001 times" in report.guilty[0].message


def test_a_float_is_a_setting_for_torch(torch):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.k = k
            return k * x

        backward = staticmethod(lambda ctx, dy: (ctx.k * dy, None))

    functional = torch.nn.functional
    for fn in (Scale.apply, functional.leaky_relu, functional.dropout):
        assert len(tape.gradcheck(torch_op(fn), V, 0.2).rows) == 1
    assert len(tape.gradcheck(torch_op(torch.mul), V, 0.2).rows) == 2


def test_jax_takes_settings_and_dicts_of_weights(jax):
    def layer(p, x, settings):
        y = x @ p["w"]
        return y / (y.std() + float(settings["eps"])) if settings["mode"] == "train" else y

    report = tape.gradcheck(jax_op(layer), {"w": WIDE.T}, V, {"eps": 0.1, "mode": "train"})
    assert [row.name for row in report.rows] == ["p.w", "x"]
    fixed = jax.custom_vjp(lambda k, x: k * x, nondiff_argnums=(0,))
    fixed.defvjp(lambda k, x: (k * x, None), lambda k, _, dy: (k * dy,))
    none = jax.custom_vjp(lambda k, x: k * x)
    none.defvjp(lambda k, x: (k * x, k), lambda k, dy: (None, k * dy))
    for rule in (fixed, none):
        assert [row.name for row in tape.gradcheck(jax_op(rule), 0.2, V).rows] == ["x"]


def test_jax_code_may_take_float32_alone(jax):
    report = tape.gradcheck(jax_op(lambda x: jax.lax.mul(x, np.float32(U))), V)
    assert "works in float32" in str(report)
