import functools
import gc
import weakref

import numpy as np
import pytest

from tape import Graph, Tensor, losses, nn
from tests.ops.table import CASES, graph
from tests.viewing.samples import long_sum, recurrence, square_plus

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("wrap", [Tensor, np.float32], ids=["tensor", "constant"])
@pytest.mark.parametrize(
    ("op", "value", "made"), [("log", -1, "NaN"), ("log", 0, "-inf"), ("exp", 100, r"\+inf")]
)
def test_the_op_that_makes_a_bad_value_stops_the_graph(record, wrap, op, value, made):
    g = Graph(debug=True, record=record)
    with pytest.raises(FloatingPointError, match=rf"^{op}.*made {made} at \[1\]") as caught:
        getattr(g, op)(wrap([1, value]))
    assert __file__ in str(caught.value)
    assert "getattr(g, op)(wrap([1, value]))" in str(caught.value)


def test_the_line_is_the_users_even_through_an_operator_or_a_layer():
    layer = nn.Linear(2, 1, rng=0)
    layer.weight.data[...] = 1e30
    with Graph(debug=True) as g:
        with pytest.raises(FloatingPointError, match=r"(?s)^div.*Tensor\(1.0\) / 0"):
            Tensor(1.0) / 0
        with pytest.raises(FloatingPointError, match=r"(?s)^linear.*layer\(g, \[1e30"):
            layer(g, [1e30, 1e30])


def test_a_users_op_is_named_with_the_line_that_called_it():
    def spoiled(g, x):
        return g.record("spoiled", x.data * 2, (x,), lambda dy: x.accumulate(dy * NAN))

    g = Graph(debug=True)
    y = spoiled(g, g.neg(Tensor(1.0)))
    with pytest.raises(FloatingPointError, match=r"(?s)^spoiled \(entry 1\).*y = spoiled"):
        g.backward(y)


def test_a_branch_not_taken_names_sqrt():
    g, x = Graph(debug=True), Tensor([-1.0, 4.0])
    with pytest.raises(FloatingPointError, match=r"^sqrt"):
        g.where(x > 0, g.sqrt(x), 0)


def test_a_mask_times_zero_is_a_nan_that_was_made():
    with pytest.raises(FloatingPointError, match=r"^mul.*made NaN"):
        Graph(debug=True).mul(Tensor([0.0, 1.0]), [-INF, 0])


@pytest.mark.parametrize("run", [Graph.backward, lambda g: list(g.backward_steps())])
def test_backward_names_the_first_op_and_not_those_that_pass_it_on(run):
    g, x = Graph(debug=True), Tensor([0.0, 4.0], name="x")
    g.sum(g.sqrt(g.mul(x, x)))
    with pytest.raises(FloatingPointError, match=r"(?s)^sqrt.*backward made \+inf.*'x'.*g\.sqrt"):
        run(g)


@pytest.mark.parametrize(("size", "uses"), [(1e20, 1), (1.5e19, 2)])
def test_overflow_in_a_pending_gradient_is_caught(size, uses):
    g, W = Graph(debug=True), Tensor([[1e-30]], name="W")
    y = g.concat([g.matmul(W, [size]) for _ in range(uses)])
    with pytest.raises(FloatingPointError, match=r"^matmul.*'W'"):
        g.backward(y, [size] * uses)


@pytest.mark.parametrize("record", [True, False])
def test_a_nan_in_the_data_is_traced_to_where_it_came_in(record):
    g = Graph(debug=True, record=record)
    h = g.tanh(g.mul(Tensor([1.0, 2.0]), [1, NAN]))
    with pytest.raises(FloatingPointError, match=r"^mul.*input 1.*already held NaN at \[1\].*sum"):
        g.sum(h)


def test_a_nan_made_beside_a_masked_one_is_named_too():
    g = Graph(debug=True)
    h = g.log(g.add(Tensor([1.0, -5.0, 1.0]), [NAN, 1, 1]))
    with pytest.raises(FloatingPointError, match=r"log \(entry 1\) made more NaN"):
        g.sum(g.where([0, 1, 1], h, 0))


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_loss_that_is_not_finite_is_refused_before_any_gradient_changes(bad):
    g, x = Graph(debug=True), Tensor(1.0)
    y = g.neg(g.add(x, bad))
    with pytest.raises(FloatingPointError, match=r"^add.*reached the output"):
        g.backward(y)
    assert x.grad == y.grad == 0


def test_no_op_is_blamed_for_a_gradient_that_was_bad_before():
    g, x, y = square_plus(debug=True)
    with pytest.raises(FloatingPointError, match="`grad` holds NaN"):
        g.backward(y, NAN)
    x.grad = NAN
    with pytest.raises(FloatingPointError, match=r"'x'.*from before this pass"):
        g.backward(y)


MASKED = {
    "added mask": lambda g, x: g.softmax(g.add(x, [0, -INF])),
    "chosen mask": lambda g, x: g.exp(g.log_softmax(g.where([1, 0], x, -INF))),
    "banned row": lambda g, x: g.softmax(g.add(x, -INF)),
    "banned class": lambda g, x: losses.cross_entropy(g, g.add(x, [0, -INF]), [[1.0, 0], [1, 0]]),
    "open clip": lambda g, x: g.clip(x, 0),
    "missing target": lambda g, x: g.where([1, 0], g.sub(x, [0, NAN]), 0),
    "padded step": lambda g, x: g.where(0, g.index(g.add(x, [[0], [NAN]]), 1), g.index(x, 0)),
    "copied padding": lambda g, x: g.where([1, 0], x, g.stop_gradient([NAN, 1])),
    "masked loss": lambda g, x: losses.l2(g, x, [[0, NAN]] * 2, mask=[[1, 0]] * 2),
    "masked slope": lambda g, x: g.sqrt(g.where([1, 0], x, 0)),
    "causal": lambda g, x: g.dot_product_attention(x, x, x, causal=True),
    "padded keys": lambda g, x: g.dot_product_attention(x, x, [[1], [NAN]], mask=[1, 0]),
    "padded sequence": lambda g, x: g.rnn([[1, 1], [NAN, NAN]], x, x, lengths=[1])[0],
}


@pytest.mark.parametrize("name", MASKED)
def test_what_a_mask_leaves_out_is_no_alarm(name):
    g, x = Graph(debug=True), Tensor([[1.0, 2.0], [3.0, 4.0]])
    g.backward(g.sum(MASKED[name](g, x)))
    assert np.isfinite(x.grad).all()


def overwrite(x):
    x.data[0] = 5


def rebind(x):
    x.data = x.data + 1


def rebind_and_write_the_old(x):
    old, x.data = x.data, x.data.copy()
    old[0] = 5


def reshape(x):
    x.data = x.data.reshape(2, 1)


@pytest.mark.parametrize("write", [overwrite, rebind, rebind_and_write_the_old, reshape])
@pytest.mark.parametrize(("target", "named"), [("w", "mul.*input 0.*'w'"), ("h", "exp.*result")])
def test_a_write_is_caught_before_any_gradient_changes(write, target, named):
    g, w, b = Graph(debug=True), Tensor([1.0, 2.0], name="w"), Tensor(1.0)
    h = g.exp(g.mul(w, w))
    loss = g.add(g.sum(h), b)
    write({"w": w, "h": h}[target])
    with pytest.raises(RuntimeError, match=rf"(?s)^{named}.*written to.*h = g\.exp"):
        g.backward(loss)
    assert not any(x.grad.any() for x in (w, b, h, loss))


def test_a_write_that_is_undone_leaves_the_graph_usable():
    g, x, y = square_plus(debug=True)
    x.data += 1
    with pytest.raises(RuntimeError, match="written to"):
        g.backward(y)
    x.data -= 1
    g.backward(y)
    assert x.grad == 7


def test_a_write_between_steps_is_caught():
    g, x, y = square_plus(debug=True)
    with pytest.raises(RuntimeError, match=r"^mul.*written to"):
        for _ in g.backward_steps(y):
            x.data += 1


@pytest.mark.parametrize("make", [recurrence, functools.partial(long_sum, 3000)])
def test_debugging_changes_no_bit_of_a_pending_gradient(make):
    results = []
    for debug in (False, True):
        g, W, loss = make(debug=debug)
        g.backward(loss)
        results.append(W.grad.tobytes())
    assert results[0] == results[1]


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=repr)
def test_no_op_raises_a_false_alarm_or_is_changed_by_being_drawn(case):
    results = []
    for looking in (False, True):
        g, xs = graph(debug=looking), [Tensor(x) for x in case.arrays(np.float32)]
        loss = g.sum(g.stack([g.vdot(y, y) for y in case.run(g, *xs)]))
        before = g.to_html(output=loss) if looking else None
        g.backward(loss)
        assert not looking or g.to_html() == before
        results.append([x.grad.tobytes() for x in xs])
    assert results[0] == results[1]


@pytest.mark.parametrize("record", [True, False])
def test_a_debugged_graph_keeps_nothing_alive(record):
    gc.disable()
    try:
        g = Graph(debug=True, record=record)
        masked = weakref.ref(g.add(Tensor([1.0, 2.0]), [0, -INF]))
        if record:
            del g
        assert masked() is None
    finally:
        gc.enable()
