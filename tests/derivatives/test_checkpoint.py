"""`checkpoint`, against the same function without it."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, losses, nn
from tests.derivatives.test_vmap import normal

XS = np.float32(normal(12, 2, 3))


def unchanged(fn):
    return fn


@tape.op
def cube(g, x):
    (x,) = g.operands(x)
    return g.record("cube", x.data**3, (x,), lambda dy: x.accumulate(3 * x.data**2 * dy))


class Model(nn.Module):
    """It has dropout, a result that is closed over, one that gets out by the side, and nesting."""

    def __init__(self, wrap, compiled=False):
        self.cell, self.scale = nn.GRUCell(3, 4, rng=0), Tensor(np.ones(4) / 2, dtype="f4")
        self.wrap, self.step = wrap, tape.compile(self.cell) if compiled else self.cell

    def forward(self, g, xs):
        scale, h, penalties = g.exp(self.scale), None, []

        def step(g, x, h):
            h = g.dropout(self.step(g, x, h)[1], 0.3) * scale
            penalties.append(g.sum(cube(g, h)))
            return g.tanh(h)

        def stretch(g, h, *, xs):
            for x in xs:
                h = self.wrap(step)(g, x, h)
            return {"h": h}

        for t in range(0, len(xs), 4):
            h = self.wrap(stretch)(g, h, xs=xs[t : t + 4])["h"]
        return g.sum(h * h) + sum(penalties)


@pytest.mark.parametrize("way", ["plain", "lazy", "debug", "compiled cell", "compiled"])
def test_it_changes_no_value_no_gradient_and_no_draw(way):
    found = []
    for wrap in unchanged, tape.checkpoint:
        model, rng = Model(wrap, way == "compiled cell"), np.random.default_rng(0)
        step = tape.compile(model, rng=rng, strict=True)
        for _ in range(5):
            if way == "compiled":
                loss = step(XS)
            else:
                g = Graph(rng=rng, lazy=way == "lazy", debug=way == "debug")
                g.backward(loss := model(g, XS))
        found.append([loss.data, rng.random(), *[w.grad for w in model.parameters()]])
    for one, other in zip(*found, strict=True):
        assert_allclose(one, other, rtol=2e-4, atol=1e-5)


def test_derivatives_of_any_order_are_the_same_and_no_gradient_leaks():
    found = []
    for wrap in unchanged, tape.checkpoint:
        model, xs = Model(wrap), np.float64(XS)
        _, pullback = tape.vjp(model, xs)
        found.append(
            [
                tape.grad(model, training=True, rng=np.random.default_rng(0))(xs),
                pullback(1)[0] + pullback(2)[0],
                tape.hvp(model)(xs, xs),
                tape.vmap(tape.grad(model))(np.stack([xs, -xs])),
            ]
        )
        assert not any(w.has_grad for w in model.parameters())
        with Graph(training=False) as g:
            penalty = wrap(lambda g, xs, model=model: g.sum(tape.grad(model)(g, xs) ** 2))
            g.backward(penalty(g, XS))
        found[-1].append(model.scale.grad)
    for one, other in zip(*found, strict=True):
        assert_allclose(one, other, rtol=1e-5)


def test_gradcheck_takes_it():
    model = Model(tape.checkpoint).astype(np.float64)
    assert tape.gradcheck(model, np.float64(XS[:5]))


@pytest.mark.parametrize("way", ["plain", "lazy", "own op", "leaves", "grad"])
def test_it_takes_a_fraction_of_the_memory(way):
    cell, xs = nn.GRUCell(40, 40, rng=0), np.float32(normal(900, 4, 40))

    def stretch(g, h, start):
        for x in xs[start : start + 30]:
            h = cell(g, Tensor(x) if way == "leaves" else x, h)[1]
            h = cube(g, g.tanh(h)) if way == "own op" else h
        return h

    def peak(wrap):
        def loss(g, h):
            for start in range(0, len(xs), 30):
                h = wrap(stretch)(g, h, start)
            return g.sum(h)

        tracemalloc.start()
        if way == "grad":
            tape.grad(loss)(xs[0])
        else:
            g = Graph(lazy=way == "lazy")
            g.backward(loss(g, xs[0]))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(tape.checkpoint)  # which compiles
    assert peak(tape.checkpoint) < peak(unchanged) / 8


def test_a_long_sum_stays_exact():
    def stretch(g, total):
        for _ in range(200):
            total = total + b * 0.1
        return total

    b, total = Tensor(1.0), 0.0
    with Graph() as g:
        for _ in range(200):
            total = tape.checkpoint(stretch)(g, total)
    g.backward(total)
    assert b.grad == pytest.approx(4000, rel=1e-5)


def test_a_result_that_is_also_used_inside_gets_its_whole_gradient():
    x, g = Tensor(3.0), Graph()
    square, double = tape.checkpoint(lambda g, x: (y := x * x, 2 * y))(g, x)
    g.backward(g.add(square, double))
    assert (square.grad, x.grad) == (3, 18)


def test_a_loss_finds_the_logits_of_a_result():
    x, g = Tensor([200.0]), Graph()
    p = tape.checkpoint(lambda g, x: g.sigmoid(2 * x))(g, x)
    g.backward(losses.binary_cross_entropy(g, p, [0.0], from_logits=False))
    assert x.grad.tolist() == [2]


def test_a_buffer_may_be_reused_a_weight_frozen_and_the_mode_switched():
    w, b, buffer = Tensor([1.0, 1.0]), Tensor([1.0, 1.0]), np.zeros(2, "f4")
    with Graph(training=False) as g:
        total = 0.0
        for i in range(3):
            buffer[:] = i, 1
            total += tape.checkpoint(lambda g, x: g.sum(g.dropout(w, 0.5) * x * b))(g, buffer)
    b.requires_grad, g.training = False, True
    g.backward(total)
    assert (w.grad.tolist(), b.has_grad, g.training) == ([3, 3], False, True)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("slip", ["draw", "counter", "weight", "branch", "ids"])
def test_a_second_run_that_differs_is_an_error(slip, lazy):
    rng, weights, h = np.random.default_rng(0), [Tensor(2.0), Tensor(2.0)], Tensor(0.0)
    table, g = Tensor([[1.0], [2.0]]), Graph(lazy=lazy)
    slips = {  # h stays 0 in most, so that the results alone would not tell
        "draw": lambda g, h: h * rng.random(),
        "counter": lambda g, h: h * (t + 1),
        "weight": lambda g, h: h * weights[t],
        "branch": lambda g, h: g.sin(h) if t else g.relu(h),
        "ids": lambda g, h: h + g.sum(g.lookup(table, t)),
    }
    for t in range(2):  # noqa: B007
        h = tape.checkpoint(slips[slip])(g, h)
    with pytest.raises(RuntimeError, match="checkpoint: the second run of <lambda>"):
        g.backward(h)


def test_a_write_is_an_error_before_any_gradient_has_changed():
    w, v, g = Tensor(2.0), Tensor(1.0), Graph()
    y = g.mul(tape.checkpoint(lambda g: w * w)(g), v)
    w.data += 1
    with pytest.raises(RuntimeError, match="written to since checkpoint used it"):
        g.backward(y)
    assert not v.has_grad

    def writing(g, x):
        y = g.exp(x)
        z = y * y
        y.data[...] = 0
        return z

    with pytest.raises(RuntimeError, match="written to"):
        g.backward(tape.checkpoint(writing)(g := Graph(), w))


def test_it_leaves_no_cycles():
    model = Model(tape.checkpoint)
    gc.collect()
    g = Graph()
    g.backward(model(g, XS))
    del g
    assert gc.collect() == 0


def test_a_bad_call_is_explained():
    with pytest.raises(TypeError, match="must be a function"):
        tape.checkpoint(3)
    with pytest.raises(TypeError, match="with a graph first"):
        tape.checkpoint(cube)(Tensor(1))


def scaled_gradient(g, x, factor):
    (x,) = g.operands(x)
    return g.record("scale", x.data.copy(), (x,), lambda dy: x.accumulate(factor * dy))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda g, table, t: table[t],
        lambda g, table, t: table[t, 0],
        lambda g, table, t: table[t : t + 1, 0],
        lambda g, table, t: g.sum(table, axis=t) * [1, 2],
        lambda g, table, t: g.lookup(table, np.array([t])),
        lambda g, table, t: g.where(np.arange(2) == t, table, 0),
        lambda g, table, t: tape.losses.cross_entropy(g, table[0], t),
        lambda g, table, t: scaled_gradient(g, table, t - 2),
        lambda g, table, t: scaled_gradient(g, table, np.full(2, t + 0.5)),
        lambda g, table, t: scaled_gradient(g, table, [t + 0.5, 1]),
        lambda g, table, t: tape.vmap(lambda g, i: g.lookup(table, i))(g, np.array([t])),
        tape.compile(lambda g, table, t: g.lookup(table, t)),
    ],
)
def test_a_counter_that_changes_only_the_gradient_is_an_error_unless_it_is_passed(pick, lazy):
    def gradient(wrap, is_passed):
        table, total = Tensor(np.zeros((2, 2))), 0
        with Graph(lazy=lazy) as g:
            for t in range(2):
                stretch = wrap(lambda g, *given: g.sum(pick(g, table, *given or [t])))  # noqa: B023
                total = total + stretch(g, *[t] * is_passed) * (t + 1)
        g.backward(total)
        return table.grad.tolist()

    assert gradient(tape.checkpoint, True) == gradient(lambda fn: fn, True)
    with pytest.raises(RuntimeError, match="checkpoint: the second run"):
        gradient(tape.checkpoint, False)


def test_a_stretch_may_write_to_an_array_that_it_is_given():
    @tape.checkpoint
    def stretch(g, h, buffer):
        buffer *= 2
        return h * buffer

    w, g, buffer = Tensor([1.0]), Graph(), np.ones(1)
    h = w
    for _ in range(3):
        buffer[:] = 1
        h = stretch(g, h, buffer)
    g.backward(h)
    assert w.grad.tolist() == [8]


def test_a_closure_may_keep_a_log():
    def logged(g, x):
        (x,) = g.operands(x)
        log.append(0)
        return g.record(
            "logged", 2 * x.data, (x,), lambda dy: log.append(1) or x.accumulate(2 * dy)
        )

    log, x, g = [], Tensor(1.0), Graph()
    saving = tape.checkpoint(logged)
    g.backward(saving(g, saving(g, x)))
    assert (x.grad, log) == (4, [0, 0, 0, 1, 0, 1])


def test_what_an_op_saves_in_a_list_is_freed():
    def square(g, x):
        (x,) = g.operands(x)
        saved = [2 * x.data]
        references.append(weakref.ref(saved[0]))
        return g.record("square", x.data**2, (x,), lambda dy: x.accumulate(saved[0] * dy))

    references, x, g = [], Tensor([3.0]), Graph()
    y = tape.checkpoint(square)(g, x)
    assert references[0]() is None
    g.backward(y)
    assert x.grad.tolist() == [6]


class Scaling:
    def __init__(self, x, factor):
        self.x, self.factor = x, factor

    def backward(self, dy):
        self.x.accumulate(self.factor * dy)


def by_a_dict(x, factor):
    held = {"factor": factor}
    return lambda dy: x.accumulate(held["factor"] * dy)


def by_an_object(x, factor):
    held = Scaling(x, np.array(factor))
    return lambda dy: held.backward(dy)


@pytest.mark.parametrize(
    "closure", [by_a_dict, by_an_object, lambda *args: Scaling(*args).backward]
)
def test_a_factor_is_compared_whatever_holds_it(closure):
    def gradient(is_passed):
        def scaled(g, h, *given):
            return g.record("scale", h.data.copy(), (h,), closure(h, *given or [factor]))

        x = h = Tensor(1.0)
        with Graph() as g:
            for factor in 1.0, 2.0:
                h = tape.checkpoint(scaled)(g, h, *[factor] * is_passed)
        g.backward(h)
        return x.grad

    assert gradient(True) == 2
    with pytest.raises(RuntimeError, match="checkpoint: the second run"):
        gradient(False)
