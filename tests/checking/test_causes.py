"""A verdict names the op and the true cause, in numbers that can be worked by hand."""

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.checking import slips
from tests.checking.custom import blamed, entrywise, failure, square
from tests.checking.slips import SLIPS, WIDE, U, V


@pytest.mark.parametrize("name", SLIPS)
def test_a_beginners_slip_is_named_with_its_cause(name):
    _, is_explained, text = slips.verdict(name)
    assert is_explained, text


@pytest.mark.parametrize("name", SLIPS)
def test_and_so_it_is_in_the_middle_of_a_function(name):
    op, inputs, _ = SLIPS[name]

    def model(g, *xs):
        ys = op(g, *[g.mul(x, 1.1) for x in xs])
        return g.sum(g.sin(g.stack(ys) if isinstance(ys, list) else ys))

    (finding,) = failure(model, *inputs).guilty
    assert finding.op == name
    assert finding.message[:30] == failure(op, *inputs).guilty[0].message[:30]


class Scale:
    def __init__(self, accumulates):
        self.w, self.accumulates = Tensor(U, name="w"), accumulates

    def __call__(self, g, x):
        (x,) = g.operands(x)

        def backward(dy):
            x.accumulate(self.w.data * dy)
            if self.accumulates:
                self.w.accumulate(x.data * dy)

        return g.record("scale", x.data * self.w.data, (x,), backward)


@pytest.mark.parametrize("accumulates", [True, False])
@pytest.mark.parametrize("is_constant", [True, False])
def test_an_input_that_is_not_listed_is_named(accumulates, is_constant):
    layer = Scale(accumulates)
    report = failure(layer, Tensor(V, requires_grad=not is_constant), params=[layer.w])
    assert blamed(report) == [("scale", "unlisted")]
    assert "leaves w out" in report.guilty[0].message


def test_so_is_one_that_is_not_checked_and_it_is_left_as_it_was():
    w = Tensor(U)
    assert blamed(failure(lambda g, x: slips.weight_unlisted(g, x, w), V))[0][1] == "unlisted"
    assert not w.has_grad


def test_an_op_may_hold_a_tensor_for_its_shape_alone():
    def spread(g, x, like):
        x, like = g.operands(x, like)
        y = np.full(like.shape, x.data)
        return g.record("spread", y, (x,), lambda dy: x.accumulate(dy.sum() + 0 * like.size))

    assert tape.gradcheck(lambda g, x, like: spread(g, x, like) * like, 2.0, V).passed


def test_scaling_dy_in_place_fails():
    def double(g, x):
        def backward(dy):
            dy *= 2
            x.accumulate(dy)

        return g.record("double", 2 * x.data, (x,), backward)

    assert "changes `dy`" in failure(double, V).guilty[0].message


def test_a_state_that_a_loop_binds_again_is_named():
    def run(g, h):
        for _ in range(3):
            before = h
            h = g.record("step", np.sin(h.data), (h,), lambda dy: before.accumulate(np.cos(before.data) * dy))  # noqa: B023, E501  # fmt: skip
        return h

    report = failure(run, V)
    assert blamed(report) == [("step", "rebound")]
    assert "`before` was bound again" in report.guilty[0].message


@pytest.mark.parametrize("factor", [1, 2])
def test_a_variable_that_is_bound_again_without_harm_is_not_blamed(factor):
    def exp(g, x):
        y = np.exp(x.data)
        y = g.record("mine", y, (x,), lambda dy: x.accumulate(factor * dy * y.data))
        return y

    if factor == 1:
        assert tape.gradcheck(exp, V).passed
    else:
        assert blamed(failure(exp, V)) == [("mine", "factor")]


@pytest.mark.parametrize("run", [tape.gradcheck, lambda op, x: op(Graph(), Tensor(x))])
def test_a_missing_comma_is_explained(run):
    with pytest.raises(TypeError, match=r"sq: the inputs .* must be a tuple"):
        run(lambda g, x: g.record("sq", x.data**2, (x), None), V)


def test_a_wrong_shape_is_explained_also_if_it_is_added_by_hand():
    def matvec(g, w):
        def backward(dy):
            w.grad += np.outer(V, dy)

        return g.record("matvec", w.data @ V, (w,), backward)

    assert "transposed" in failure(matvec, WIDE).guilty[0].message


def test_any_other_error_in_a_closure_names_the_op_and_keeps_its_traceback():
    with pytest.raises(tape.GradientError, match=r"(?s)in square.*ZeroDivisionError") as caught:
        tape.gradcheck(square(lambda x, dy: 1 / 0), V)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_sum_over_too_many_axes_is_not_taken_for_a_missing_mask():
    def softmax(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    op = entrywise("mine", softmax, lambda x, dy: softmax(x) * (dy - (dy * softmax(x)).sum()))
    assert "wrong axes" in failure(op, WIDE).guilty[0].message


def test_a_mask_drawn_again_from_a_generator_of_its_own_is_explained():
    def dropout(g, x):
        rng = np.random.default_rng(0)
        return entrywise(
            "mine",
            lambda x: x * rng.integers(2, size=30),
            lambda x, dy: dy * rng.integers(2, size=30),
        )(g, x)

    assert "random numbers again" in failure(dropout, np.ones(30)).guilty[0].message


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("use", ["plain", "tied", "table"])
def test_a_padding_row_passes_and_is_noted(use, order):
    embed, lstm, ids = nn.Embedding(4, 2, padding_idx=1, rng=0), nn.LSTM(2, 2, rng=0), [1, 3, 1]

    def model(g):
        if use == "table":
            return lstm(g, ids, table=embed.weight)[0]
        y = g.tanh(embed(g, ids) + 0.5)
        return g.linear(y, embed.weight) if use == "tied" else y

    assert "Row 1 of weight is padding" in str(tape.gradcheck(model, params=embed, order=order))


def test_a_users_op_may_be_called_padding():
    def op(factor):
        return entrywise("padding", lambda x: np.pad(x, 1), lambda x, dy: factor * dy[1:-1])

    assert tape.gradcheck(op(1), V).passed
    assert blamed(failure(op(2), V)) == [("padding", "factor")]


def test_padding_shelters_no_mistake_in_its_row():
    embed = nn.Embedding(4, 2, padding_idx=1, rng=0)
    assert failure(lambda g: embed(g, [1, 3]) + embed.weight.data[1], params=embed).findings


@pytest.mark.parametrize("max_entries", [2000, 0])
def test_a_failure_on_an_array_shows_one_derivative(max_entries):
    report = failure(slips.softmax_diagonal, V, max_entries=max_entries)
    (row,), y = report.rows, np.exp(V) / np.exp(V).sum()
    i, (j,) = int(row.output[2]), row.index
    assert (row.analytic, row.numeric) == (0, pytest.approx(-y[i] * y[j]))
    assert f"∂y[{i}]/∂x[{j}]" in str(report) and "∂y[" in report.guilty[0].message
    assert "random" not in report.guilty[0].message and "weighted" not in str(report)


def test_second_derivatives_of_inputs_and_parameters_pass():
    cell = nn.GRUCell(4, 2, rng=0)
    report = tape.gradcheck(lambda g, x: cell(g, g.dropout(x, 0.3)), V, params=cell, order=2)
    assert {row.name for row in report.rows if row.order == 2} >= {"x", "weight_hh", "dy[0]"}
    assert "(2nd)" in str(report)


def test_a_backward_that_is_right_only_to_first_order_fails_the_second():
    def cube(g, x):
        slope = g.stop_gradient(3 * x * x)
        return g.record("cube", x.data**3, (x,), lambda dy: x.accumulate(slope.data * dy))

    assert tape.gradcheck(cube, V).passed
    assert "the second do not" in failure(cube, V, order=2).findings[0].message


def test_a_backward_that_cannot_be_traced_is_no_pass():
    with pytest.raises(TypeError, match="'square' has no higher derivative"):
        tape.gradcheck(square(lambda x, dy: 2 * np.asarray(x) * dy), V, order=2)


@pytest.mark.parametrize("order", [0, 3])
def test_there_are_two_orders(order):
    with pytest.raises(ValueError, match="order"):
        tape.gradcheck(Graph.tanh, V, order=order)
