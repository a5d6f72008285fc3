"""Wrong gradients fail, and the report says where and why."""

import inspect
import time

import numpy as np
import pytest

import tape
from tape import Tensor, nn
from tests.checking import custom
from tests.checking.custom import blamed, entrywise, failure, square

X = np.array([0.3, -1.2, 0.8, 2.0])
W = np.random.default_rng(0).normal(size=(4, 4))
METHODS = pytest.mark.parametrize("max_entries", [2000, 0], ids=["entries", "directions"])
MISTAKES = {
    "sign": lambda x, dy: -2 * x * dy,
    "factor": lambda x, dy: x * dy,
    "missing": lambda x, dy: 0 * x,
    "ignores dy": lambda x, dy: 2 * x,
    "wrong": lambda x, dy: 2 * x * x * dy,
    "not finite": lambda x, dy: x * np.nan,
}
halved = square(MISTAKES["factor"])


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def assigning(g, x):
    (x,) = g.operands(x)

    def backward(dy):
        x.grad[...] = 2 * dy

    return g.record("double", 2 * x.data, (x,), backward)


@METHODS
@pytest.mark.parametrize("kind", MISTAKES)
def test_the_usual_mistakes_are_named_inside_a_compound(kind, max_entries):
    op = square(MISTAKES[kind])
    report = failure(
        lambda g, x: g.logsumexp(W @ op(g, g.tanh(W @ x)) + x), X, max_entries=max_entries
    )
    assert blamed(report) == [("square", kind)]
    assert report.guilty[0].position == 2
    assert "square, entry 2 of the tape" in str(report)


def test_the_table_gives_the_worst_entry_and_the_true_gradient_of_a_scalar():
    (row,) = failure(lambda g, x: g.sum(halved(g, x)), X).rows
    assert (row.name, row.index, row.status) == ("x", (3,), "WRONG")
    assert [row.analytic, row.numeric] == pytest.approx([2, 4])
    assert [row.absolute_error, row.relative_error] == pytest.approx([2, 0.5])


def test_a_users_op_is_shown_with_its_line_and_its_callers():
    def model(g, x):
        model.line = next_line()
        return halved(g, x)

    (finding,) = failure(model, X).guilty
    assert finding.file == custom.__file__
    assert finding.places[1] == (__file__, model.line)
    assert "0.5 times" in finding.message
    assert "return halved(g, x)" in str(finding)


def test_a_built_in_op_is_shown_at_the_users_line(monkeypatch):
    monkeypatch.setattr("tape.ops.activations._tanh_slope", lambda y, dy: 0 * dy)
    cell = nn.RNNCell(4, 3, rng=0)

    def model(g, x):
        model.line = next_line()
        return cell(g, x)

    (finding,) = failure(model, X, params=cell).guilty
    assert (finding.op, finding.file, finding.line) == ("tanh", __file__, model.line)


def test_an_op_in_a_loop_is_one_finding():
    def loop(g, x):
        for _ in range(8):
            x = g.tanh(halved(g, x) + 0.5)
        return x

    (finding,) = failure(loop, X).guilty
    assert (finding.position, *finding.repeats) == tuple(range(21, -1, -3))


def test_two_guilty_ops_are_both_named_even_if_they_cancel():
    flip = entrywise("flip", np.sin, lambda x, dy: -np.cos(x) * dy)
    report = failure(lambda g, x: square(MISTAKES["sign"])(g, flip(g, x)), X)
    assert blamed(report) == [("square", "sign"), ("flip", "sign")]
    assert report.rows[0].status == "ok"


def test_a_wrong_op_that_leads_nowhere_is_ignored():
    assert tape.gradcheck(lambda g, x: (halved(g, x), g.tanh(x))[1], X).passed


def test_assigning_is_caught_where_the_input_is_used_once():
    report = failure(assigning, X)
    assert blamed(report) == [("double", "assigns")]
    assert "right despite the mistake" in str(report)


def test_assigning_does_not_incriminate_the_op_whose_share_it_erases():
    report = failure(lambda g, x: assigning(g, x) * g.tanh(x), X)
    assert blamed(report) == [("double", "assigns")]


def test_scaling_the_gradient_that_was_there_is_caught():
    def double(g, x):
        def backward(dy):
            x.accumulate(dy)
            x.grad *= 2

        return g.record("double", 2 * x.data, (x,), backward)

    assert blamed(failure(double, X)) == [("double", "not added")]


def test_losing_a_repeated_row_is_caught():
    def gather(g, x, ids):
        def backward(dy):
            dx = np.zeros(x.shape)
            dx[ids] += dy
            x.accumulate(dx)

        return g.record("gather", x.data[ids], (x,), backward)

    report = failure(gather, X, [1, 1, 2])
    assert blamed(report) == [("gather", "wrong")]
    assert report.rows[0].index == (1,)


def test_an_op_may_add_straight_into_the_gradient_array():
    def double(g, x):
        return g.record("double", 2 * x.data, (x,), lambda dy: np.add(x.grad, 2 * dy, out=x.grad))

    tape.gradcheck(lambda g, x: double(g, g.tanh(x)), X)
    g, x = tape.Graph(), tape.Tensor(0.0)
    g.backward(double(g, g.tanh(x)))
    assert x.grad == 2


@pytest.mark.parametrize(
    "op",
    [
        entrywise("mine", lambda x: np.negative(x, out=x).copy(), lambda x, dy: -dy),
        entrywise("mine", np.square, lambda x, dy: np.multiply(x, 2 * dy, out=x)),
    ],
    ids=["forward", "backward"],
)
def test_overwriting_an_input_does_not_incriminate_the_op_that_made_it(op):
    assert blamed(failure(lambda g, x: op(g, g.exp(x)), X)) == [("mine", "overwrites")]


def test_a_write_between_ops_blames_none():
    def model(g, x):
        h = g.exp(x)
        h.data *= 2
        return g.tanh(h)

    report = failure(model, X)
    assert ([finding.kind for finding in report.findings], report.guilty) == (["written"], ())


def test_a_buffer_shared_between_calls_is_caught():
    saved = {}

    def exp(g, x):
        saved["y"] = np.exp(x.data)
        return g.record("mine", saved["y"], (x,), lambda dy: x.accumulate(saved["y"] * dy))

    report = failure(lambda g, x: exp(g, g.tanh(exp(g, x))), X)
    assert [(finding.op, finding.position) for finding in report.guilty] == [("mine", 0)]


def test_a_multi_output_op_that_forgets_one_dy_is_named():
    def both(g, x):
        (x,) = g.operands(x)
        ys = np.sin(x.data), np.cos(x.data)
        return g.record("both", ys, (x,), lambda dsin, dcos: x.accumulate(ys[1] * dsin))

    assert blamed(failure(lambda g, x: g.mul(*both(g, x)), X)) == [("both", "wrong")]


def test_the_wrong_input_of_an_op_is_named():
    def product(g, a, b):
        a, b = g.operands(a, b)
        return g.record("product", a.data * b.data, (a, b), lambda dy: a.accumulate(b.data * dy))

    report = failure(product, X, X + 1)
    assert "no gradient to its input 1" in report.guilty[0].message
    assert [row.status for row in report.rows] == ["ok", "WRONG"]


@pytest.mark.parametrize("size", [1000, 100_000])
def test_one_entry_that_is_one_percent_off_is_found(size):
    scales = np.ones(size)
    scales[617] = 1.01
    op = square(lambda x, dy: 2 * x * dy * scales)
    x = np.random.default_rng(0).normal(size=size)
    report = failure(lambda g, x: g.mean(g.tanh(op(g, x))), x)
    assert blamed(report) == [("square", "wrong")]
    assert report.rows[0].index == (617,)
    assert "at [617]" in report.guilty[0].message


def test_tiny_inputs_beside_a_constant_hide_no_small_error():
    op = entrywise("mine", np.exp, lambda x, dy: 0.999 * np.exp(x) * dy)
    assert blamed(failure(op, X * 1e-9)) == [("mine", "factor")]


def test_nor_does_a_cancellation_after_them():
    op = square(lambda x, dy: 0.999 * 2 * x * dy)
    assert blamed(failure(lambda g, x: (op(g, x) + 1e7) - 1e7, X * 1e-20)) == [("square", "factor")]


def test_an_error_among_far_larger_terms_is_traced():
    scales = np.array([1, 1, 1, 1.01])
    op = entrywise("mine", np.tanh, lambda x, dy: dy / np.cosh(x) ** 2 * scales)
    assert blamed(failure(lambda g, x: op(g, x)[3], [0.1, 0.2, 0.3, 7.0])) == [("mine", "wrong")]


def test_an_error_that_only_a_large_dy_shows_is_traced():
    op = square(lambda x, dy: 2 * x * np.clip(dy, -10, 10))
    assert blamed(failure(lambda g, x: 1000 * op(g, x), X)) == [("square", "wrong")]


@METHODS
@pytest.mark.parametrize(
    "model",
    [
        lambda g, x: 1e-30 * halved(g, x),
        lambda g, x: 1e30 * halved(g, x),
        lambda g, x: halved(g, 1e-30 * x),
        lambda g, x: halved(g, 1e30 * x),
        lambda g, x: halved(g, x) + 1e30,
        lambda g, x: g.sum(x) + 1e-12 * g.sum(halved(g, x)),
    ],
)
def test_bad_scaling_hides_no_bug(model, max_entries):
    assert blamed(failure(model, X, max_entries=max_entries)) == [("square", "factor")]


@METHODS
@pytest.mark.parametrize("x", [[0.0, 1.0, -1.0], np.zeros(8)])
def test_a_kink_hides_no_bug(x, max_entries):
    op = entrywise("mine", lambda x: np.maximum(x, 0), lambda x, dy: 2 * (x > 0) * dy)
    assert blamed(failure(op, x, max_entries=max_entries)) == [("mine", "factor")]


def test_a_slope_at_a_kink_must_lie_between_its_sides():
    def relu(slope):
        return entrywise(
            "mine", lambda x: np.maximum(x, 0), lambda x, dy: np.heaviside(x, slope) * dy
        )

    for slope in (0, 0.5, 1):
        assert tape.gradcheck(relu(slope), [0.0, 1.0, -1.0]).passed
    assert blamed(failure(relu(3), [0.0, 1.0, -1.0])) == [("mine", "at a kink")]


def test_tied_entries_must_share_dy():
    op = entrywise("top", np.max, lambda x, dy: (x == x.max()) * dy)
    assert tape.gradcheck(op, [4.0, 3.0, 1.0]).passed
    assert blamed(failure(op, [4.0, 4.0, 1.0])) == [("top", "at a kink")]


def test_kinks_that_spoil_a_smooth_function_are_explained():
    report = failure(lambda g, z: g.relu(z) + g.log1p(g.exp(-g.abs(z))), 0.0)
    assert {(one.op, one.kind) for one in report.findings} == {
        ("relu", "hidden kink"),
        ("abs", "hidden kink"),
    }
    assert (report.guilty, report.rows[0].numeric) == ((), pytest.approx(0.5))


def test_a_nan_from_a_branch_not_taken_is_traced():
    report = failure(lambda g, x: g.where(x > 0, g.sqrt(x), 0), [-1.0, 4.0])
    assert [(one.op, one.kind) for one in report.findings] == [("sqrt", "not finite")]


@METHODS
@pytest.mark.parametrize(
    ("model", "op"),
    [
        (lambda g, x: g.tanh(x) * x.data, "mul"),
        (lambda g, x: g.tanh(x.data), "tanh"),
        (lambda g, x: x / float(g.sum(x)), "div"),
        (lambda g, x: x + Tensor(g.exp(x).data), "add"),
        (lambda g, x: g.exp(x) * g.tanh(g.stop_gradient(x)), "stop_gradient"),
        (lambda g, x: g.leaky_relu(x, float(x[0])), None),
    ],
)
def test_a_cut_is_explained_and_no_op_is_blamed(model, op, max_entries):
    report = failure(model, X, max_entries=max_entries)
    (finding,) = report.findings
    assert (finding.kind, report.guilty) == ("cut", ())
    assert finding.op == op or op is None
    assert ("stop_gradient" if op == "stop_gradient" else "`.data`") in finding.message


def test_a_million_parameters_take_seconds_right_or_wrong():
    rng = np.random.default_rng(0)
    layers = [nn.Linear(700, 700, rng=rng) for _ in range(2)] + [nn.Linear(700, 30, rng=rng)]
    x, scales = rng.normal(size=(8, 700)), np.ones((700, 700))
    spoiled = entrywise("spoiled", np.copy, lambda x, dy: scales * dy)

    def model(g):
        h = g.relu(g.linear(x, spoiled(g, layers[0].weight), layers[0].bias))
        return g.softmax_cross_entropy(layers[2](g, g.tanh(layers[1](g, h))), np.arange(8))

    start = time.process_time()
    assert sum(row.entries for row in tape.gradcheck(model, params=layers).rows) > 1_000_000
    scales[123, 456] = 1.01
    report = failure(model, params=layers)
    assert (blamed(report), report.rows[0].index) == ([("spoiled", "wrong")], (123, 456))
    assert time.process_time() - start < 60


@pytest.mark.parametrize("seed", range(5))
def test_a_small_entry_of_an_op_is_checked_even_if_larger_paths_drown_it(seed):
    slopes, scales = np.array([1, 1, 1, 1e-4]), np.array([1, 1, 1, 1.01])
    op = entrywise("mine", lambda x: slopes * x, lambda x, dy: scales * slopes * dy)
    assert blamed(failure(lambda g, x: op(g, x) + 100 * x, X, seed=seed)) == [("mine", "wrong")]
