"""What `gradcheck` takes, what it refuses, and what it leaves behind."""

import contextlib
import pickle
import types

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tape.sparse import SparseTensor
from tests.checking.custom import entrywise, failure, square

X = np.array([0.3, -1.2, 0.8])
halved = square(lambda x, dy: x * dy)


def names(report):
    return [row.name for row in report.rows]


def explode(g, x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("last", "error"),
    [(Graph.tanh, None), (halved, tape.GradientError), (explode, KeyboardInterrupt)],
    ids=["pass", "fail", "raise"],
)
def test_tensors_are_left_as_they_were(last, error):
    x, param, closed_over = (Tensor(np.float32([1, 2])) for _ in range(3))
    frozen = Tensor([3, 4], requires_grad=False)
    x.grad, closed_over.grad = [5, 6], [7, 8]
    tensors = x, param, closed_over, frozen
    before = [(t.data, t.data.copy(), t._grad, t._reached) for t in tensors]
    with pytest.raises(error) if error else contextlib.nullcontext():
        tape.gradcheck(lambda g, x: last(g, x * param + closed_over / frozen), x, params=[param])
    for t, (data, values, grad, reached) in zip(tensors, before, strict=True):
        assert t.data is data and t._grad is grad and t._reached is reached
        assert t.dtype == np.float32 and (t.data == values).all()
    assert (x.grad.tolist(), closed_over.grad.tolist()) == ([5, 6], [7, 8])


@pytest.mark.parametrize("is_checked", [True, False])
def test_a_sparse_gradient_is_left_as_it_was(is_checked):
    table = SparseTensor(np.ones((3, 2), np.float32))
    g = Graph()
    g.backward(g.sum(g.lookup(table, [2, 2])))
    params = [table] * is_checked
    report = tape.gradcheck(lambda g, x: g.lookup(table, [0, 1, 0]) * x, 2.0, params=params)
    assert len(report.rows) == 1 + is_checked
    assert table._grad is None
    assert table.grad.tolist() == [[0, 0], [0, 0], [2, 2]]


def test_a_check_between_forward_and_backward_changes_nothing():
    w = Tensor([3.0])
    with Graph() as g:
        loss = g.sum(w * w)
        tape.gradcheck(lambda g: g.tanh(w * 0.1), params=[w])
    g.backward(loss)
    optim.SGD([w], lr=0.5).step()
    assert w.data.tolist() == [0]


def test_everything_runs_in_float64_and_arrays_are_not_written():
    closed_over, seen = Tensor([1, 2, 3]), set()
    x = X.astype(np.float32)
    x.flags.writeable = False

    def model(g, x):
        y = g.exp(closed_over)
        seen.update([x.dtype, y.dtype])
        return x * y

    assert names(tape.gradcheck(model, x)) == ["x"]
    assert seen == {np.dtype(float)}


def test_params_may_be_a_module_a_list_or_a_mapping():
    layer = nn.Linear(3, 2, rng=0)
    assert names(tape.gradcheck(layer, X, params=layer)) == ["x", "weight", "bias"]
    for params, expected in [
        ([layer.weight, layer.weight], ["weight"]),
        (iter([layer.bias]), ["bias"]),
        (layer.bias, ["bias"]),
        ({"head": layer}, ["head.weight", "head.bias"]),
    ]:
        assert names(tape.gradcheck(lambda g: layer(g, X), params=params)) == expected


def test_so_may_any_object_that_has_parameters():
    layer = nn.Linear(3, 2, rng=0)
    holder = types.SimpleNamespace(parameters=layer.parameters)
    assert names(tape.gradcheck(lambda g: layer(g, X), params=holder)) == ["weight", "bias"]


def test_ids_settings_and_frozen_tensors_pass_through_unchecked():
    ids, frozen = np.array([2, 0]), Tensor([1, 2], requires_grad=False)

    def model(g, table, rows, scale, axis, mode, nothing):
        assert rows is ids and scale is frozen and (axis, mode, nothing) == (0, "sum", None)
        return g.sum(g.lookup(table, rows) * scale, axis)

    assert names(tape.gradcheck(model, np.ones((3, 2)), ids, frozen, 0, "sum", None)) == ["table"]


def test_the_same_tensor_may_be_given_twice():
    x = Tensor(X, name="shared")
    (row,) = tape.gradcheck(lambda g, a, b: g.vdot(a, b) + g.sum(x), x, x, params=[x]).rows
    assert (row.name, row.analytic) == ("shared", pytest.approx(2 * X[row.index] + 1))


def test_states_may_be_nested_in_inputs_and_outputs():
    cell = nn.LSTMCell(3, 3, rng=0)
    report = tape.gradcheck(lambda g, x, state: cell(g, x, state), X, (X, -X))
    assert names(report) == ["x", "state[0]", "state[1]"]
    assert failure(lambda g, x: (g.tanh(x), {"last": halved(g, x)}, None), X).guilty


def test_a_finished_result_is_a_constant_unless_it_is_an_input():
    h = Graph(record=False).tanh(Tensor([1, 2, 3]))
    assert names(tape.gradcheck(lambda g, x: x * h, X)) == ["x"]
    assert names(tape.gradcheck(lambda g, x: x * h, h)) == ["x"]
    assert (h.dtype, h._grad) == (np.float32, None)


def test_pending_weight_gradients_are_checked():
    def steps(g, weight, h):
        return weight @ g.tanh(weight @ h) @ weight

    assert tape.gradcheck(steps, np.outer(X, X + 1), X).passed


def test_an_unused_input_is_marked():
    report = tape.gradcheck(lambda g, x, y: g.tanh(x), X, X)
    assert [row.status for row in report.rows] == ["ok", "unused"]


@pytest.mark.parametrize(
    "inputs", [(), ([1, 2],), (np.zeros(0),), (Tensor(1, requires_grad=False),), (np.nan,)]
)
def test_nothing_to_check_is_an_error(inputs):
    with pytest.raises(ValueError, match="nothing to check"):
        tape.gradcheck(lambda g, *xs: g.tanh(1), *inputs)


@pytest.mark.parametrize(
    "model",
    [
        lambda g, x: g.tanh(1),
        lambda g, x: x[:0],
        lambda g, x: x + np.inf,
        lambda g, x: x + 1e30,
    ],
)
def test_checking_nothing_is_no_pass(model):
    assert [one.kind for one in failure(model, X).findings] == ["nothing checked"]


def test_a_nan_output_fails_and_its_source_is_named():
    report = failure(lambda g, x: g.tanh(g.log(x)), X)
    assert [(one.kind, one.op) for one in report.findings] == [("NaN", "log")]
    assert "NaN at [1]" in str(report)
    assert not report.guilty


def test_a_function_with_its_own_randomness_is_told_so():
    rng = np.random.default_rng(0)
    report = failure(lambda g, x: g.exp(g.tanh(x) + rng.normal(size=3)), X)
    assert [(one.kind, one.op) for one in report.findings] == [("not deterministic", "add")]
    assert "g.rng" in str(report)


@pytest.mark.parametrize("seed", range(8))
def test_so_is_one_whose_runs_often_agree_by_chance(seed):
    rng = np.random.default_rng(seed)
    report = failure(lambda g, x: g.tanh(x) * float(rng.integers(1, 3)), X)
    assert [one.kind for one in report.findings] == ["not deterministic"]


def test_a_function_that_carries_state_is_told_so():
    cell, state = nn.GRUCell(3, 2, rng=0), [None]

    def step(g, x):
        h, _ = cell(g, x, state[0])
        state[0] = h.data
        return h

    assert [one.kind for one in failure(step, X).findings] == ["not deterministic"]


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((X, X), {}, TypeError, "must be a function"),
        ((lambda g, x: x.data, X), {}, TypeError, "must return a Tensor"),
        ((Graph.tanh, X + 1j), {}, TypeError, "complex"),
        ((Graph.tanh, X), {"params": [X]}, TypeError, "Pass plain arrays as inputs"),
        ((Graph.tanh, X), {"params": [Graph().tanh(1)]}, ValueError, "must be leaves"),
        ((Graph.tanh, X), {"rtol": np.nan}, ValueError, "rtol"),
        ((Graph.tanh, X), {"max_entries": -1}, ValueError, "max_entries"),
        ((lambda g, x: x @ np.ones(5), X), {}, ValueError, "inner sizes"),
    ],
)
def test_a_bad_call_is_explained(args, options, error, words):
    with pytest.raises(error, match=words):
        tape.gradcheck(*args, **options)


def test_the_error_is_an_assertion_that_can_cross_processes():
    with pytest.raises(AssertionError) as caught:
        tape.gradcheck(halved, X)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.report == caught.value.report
    assert str(copy) == str(copy.report)
    assert not copy.report


def test_a_check_repeats_exactly():
    assert failure(halved, X) == failure(halved, X) != failure(halved, X, seed=1)


def test_names_cannot_steer_the_terminal():
    op = entrywise("a\x1b[2J", np.sin, lambda x, dy: dy)
    text = str(failure(op, Tensor(X, name="b\nc")))
    assert r"a\x1b[2J" in text and r"b\nc" in text and "\x1b" not in text
