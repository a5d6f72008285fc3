"""`Recurrent` of a compiled cell is one entry, with the results of the same cell step by step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, nn, trees
from tests.compiler.test_same_results import CELLS, weighted

pytestmark = pytest.mark.filterwarnings("error:tape.compile")
RNG = np.random.default_rng(0)
W, U, GAIN = (Tensor(RNG.normal(size=shape) / 2) for shape in [(4, 3), (4, 4), (4,)])
TABLE = nn.Embedding(5, 4, sparse=True, rng=0, dtype=np.float64).weight


def outcome(layer, params, x, state, lengths):
    g = Graph(rng=np.random.default_rng(1))
    y, last = layer(g, x, state, lengths)
    entries = len(g)
    results = [one for one in trees.flatten((y, last))[0] if one is not None]
    g.backward(weighted(g, results))
    tensors = [one for one in trees.flatten((params, x, state))[0] if isinstance(one, Tensor)]
    found = [one.data for one in results] + [one.grad.copy() for one in tensors]
    for one in tensors:
        one.zero_grad()
    return entries, found


def assert_same(cell, params, x, state=None, lengths=None, reverse=False, is_one_entry=True):
    _, expected = outcome(nn.Recurrent(cell, reverse), params, x, state, lengths)
    layer = nn.Recurrent(tape.compile(cell), reverse)
    for _ in range(2):
        entries, found = outcome(layer, params, x, state, lengths)
        assert (entries == 1) is is_one_entry, str(layer.cell)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, equal_nan=False)
    return layer


def inputs(*shape):
    return Tensor(np.random.default_rng(2).normal(size=shape))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((5, 3), None), ((1, 2, 3), None), ((4, 3), 2), ((5, 4, 3), [5, 1, 3, 2])],
)
@pytest.mark.parametrize("cell_class", CELLS)
def test_every_cell_agrees(cell_class, shape, lengths, reverse):
    cell, x = cell_class(3, 4, rng=0, dtype=np.float64), inputs(*shape)
    if lengths is not None:
        x.data[-1, ...][() if len(shape) == 2 else 1] = np.nan
    assert_same(cell, cell.parameters(), x, None, lengths, reverse)
    state = trees.mapped(lambda one: inputs(*one.shape), cell(Graph(), x.data[0])[1])
    assert_same(cell, cell.parameters(), x.data, state, lengths, reverse)


def test_reverse_reads_each_example_from_its_own_end():
    running = nn.Recurrent(
        lambda g, x, total: (y := g.add(x, 0 if total is None else total), y), True
    )
    y, last = running(Graph(), [[[1], [10]], [[2], [20]], [[4], [np.nan]]], lengths=[3, 2])
    assert (y.data[..., 0].tolist(), last.data.tolist()) == (
        [[7, 30], [6, 20], [4, 0]],
        [[7], [30]],
    )


def plain(g, x, h):
    return g.tanh(g.linear(x, W) + g.linear(h, U))


def swapping(g, x, state):
    a, b = state["a"], state["b"]
    return a, {"a": b, "b": plain(g, x, a)}


ODD_CELLS = {
    "dropout": lambda g, x, h: (y := g.dropout(plain(g, g.dropout(x, 0.3), h), 0.2), y),
    "layer norm": lambda g, x, h: (y := g.instance_norm(plain(g, x, h)) * GAIN, y),
    "batch norm": lambda g, x, h: (y := g.instance_norm(plain(g, x, h), 0), y),
    "batch size": lambda g, x, h: (y := plain(g, x, h) / len(x), y),
    "read-out": lambda g, x, h: (g.softmax(plain(g, x, h) @ U), plain(g, x, h)),
    "computed weight": lambda g, x, h: (y := plain(g, x, h) @ g.tanh(U @ U), y),
    "concatenation": lambda g, x, h: (y := g.tanh(g.linear(g.concat([x, h]), g.concat([W, U]))), y),
    "weight used twice": lambda g, x, h: (y := plain(g, x, plain(g, x, h)), y),
    "unchanged state": lambda g, x, h: (plain(g, x, h), h),
    "constant state": lambda g, x, h: (y := plain(g, x, h), g.stop_gradient(y)),
    "no use of x": lambda g, x, h: (GAIN, g.tanh(h @ U)),
    "no use of the state": lambda g, x, h: (x, g.linear(x, W)),
    "lookup": lambda g, x, h: (y := plain(g, x, h) + g.lookup(TABLE, (x[:, 0] > 0) * 2), y),
    "a check": lambda g, x, h: (y := g.clip(plain(g, x, h), h - 1, h + 1), y),
    "a fused layer": lambda g, x, h: (y := g.rnn(g.stack([x, x]), W, U, state=h)[1], y),
}


@pytest.mark.parametrize("name", ODD_CELLS)
def test_any_cell_agrees_on_one_thread_and_on_two(name, set_threads, monkeypatch):
    monkeypatch.setattr("tape.kernels.threads._WORTH_A_THREAD", 1)
    for count in (1, 2):
        set_threads(count)
        assert_same(ODD_CELLS[name], [W, U, GAIN, TABLE], inputs(4, 9, 3), inputs(9, 4))


def test_parts_of_a_state_may_swap_places():
    state = {"a": inputs(2, 4), "b": Tensor(np.ones((2, 4)))}
    assert_same(swapping, [W, U], inputs(5, 2, 3), state, [5, 2])


def test_a_state_that_keeps_changing_its_shape_runs_step_by_step():
    def growing(g, x, seen):
        seen = x if seen is None else g.concat([seen, x], 0)
        return g.sum(seen, 0) @ W.T, seen

    assert_same(growing, [W], inputs(4, 2, 3), is_one_entry=False)


def test_products_leave_the_loop_and_threads_share_the_rows():
    cell = nn.LSTMCell(3, 4, rng=0, dtype=np.float64)
    layer = assert_same(
        cell, cell.parameters(), inputs(3, 2, 3), (inputs(2, 4), inputs(2, 4)), [3, 2]
    )
    assert "forward: 1 products before the loop and 0 after; threads" in str(layer.cell)
    assert "backward: 0 products before the loop and 1 after; threads" in str(layer.cell)


def test_the_cell_is_recorded_once_for_any_length_and_follows_its_weights(recordings):
    cell = nn.GRUCell(3, 4, rng=0, dtype=np.float64)
    layer = nn.Recurrent(tape.compile(cell))
    for T in (2, 7, 300):
        cell.weight_hh.data *= 0.5
        x, h = inputs(T, 2, 3), np.zeros((2, 4))
        assert_allclose(layer(Graph(), x, h)[0].data, nn.Recurrent(cell)(Graph(), x, h)[0].data)
    assert len(recordings) == 1


def test_a_bad_id_in_the_loop_is_named():
    layer = nn.Recurrent(
        tape.compile(lambda g, x, h: (y := h + g.lookup(TABLE, (h[0] > 9) * 7), y))
    )
    with pytest.raises(IndexError, match="lookup: id 7"):
        layer(Graph(), inputs(3, 3), np.full(4, 10.0))


def test_it_runs_without_recording_and_can_be_drawn():
    cell, x = nn.LSTMCell(3, 4, rng=0, dtype=np.float64), inputs(4, 2, 3)
    layer, g = nn.Recurrent(tape.compile(cell)), Graph()
    y, _ = layer(g, x)
    assert_allclose(layer(Graph(record=False), x)[0].data, y.data)
    loss = g.sum(y)
    g.to_html()
    g.backward(loss)
    assert_allclose(x.grad, tape.grad(lambda g, x: g.sum(nn.Recurrent(cell)(g, x)[0]))(x.data))


def norm(g, x):
    return g.sqrt(g.sum(x * x, -1))


def keeping_a_norm(g, x, state):
    """The second part of its state is never read, and its slope is NaN."""
    h = plain(g, x, state[0])
    return h, (h, norm(g, g.linear(h * 0, U)))


def giving_a_norm(g, x, state):
    h = plain(g, x, state[0])
    return norm(g, h * 0 * GAIN), (h, state[1])


def reading_it_later(g, x, state):
    """Only the last step, whose x is 0, has a slope of NaN, and nothing reads that one."""
    h = plain(g, x, state[0]) * g.expand_dims(state[1], -1)
    return h, (h, norm(g, g.linear(x, W)))


def forgetting(g, x, state):
    """No gradient gets past one step, and the first has a slope of NaN."""
    h = plain(g, x, g.stop_gradient(state[0]))
    return h, (h, norm(g, g.linear(x - FIRST, W)))


FIRST = inputs(4, 2, 3).data[0]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("cell", "pick"),
    [
        (keeping_a_norm, lambda y, last: y),
        (giving_a_norm, lambda y, last: last[0]),
        (reading_it_later, lambda y, last: y),
        (forgetting, lambda y, last: last[1]),
    ],
)
def test_a_result_that_is_not_used_adds_nothing(cell, pick, threads, set_threads, monkeypatch):
    monkeypatch.setattr("tape.kernels.threads._WORTH_A_THREAD", 1)
    monkeypatch.setattr("tape.machine.loop._ROWS_PER_THREAD", 1)
    set_threads(threads)
    x, state, found = inputs(4, 2, 3), (inputs(2, 4), inputs(2)), []
    x.data[-1] *= cell is not reading_it_later
    tensors = W, U, GAIN, x, *state
    for one in cell, tape.compile(cell, strict=True):
        g = Graph()
        g.backward(g.sum(pick(*nn.Recurrent(one)(g, x, state))))
        found.append(([t.has_grad for t in tensors], [t.grad.copy() for t in tensors]))
        for t in tensors:
            t.zero_grad()
    assert len(g) == 2 and found[0][0] == found[1][0]
    for theirs, ours in zip(found[0][1], found[1][1], strict=True):
        assert_allclose(ours, theirs, atol=1e-12, equal_nan=False)


def test_a_cell_with_a_side_effect_or_a_changed_setting_does_what_its_python_does():
    class Counting(nn.Module):
        def __init__(self):
            self.steps, self.counts, self.gain = 0, False, 1.0

        def forward(self, g, x, h):
            if self.counts:
                self.steps += 1
            return (y := g.mul(x, self.gain + self.steps)), y

    cell = Counting()
    layer, x = nn.Recurrent(tape.compile(cell)), np.ones((3, 1))
    assert layer(Graph(), x)[0].data.ravel().tolist() == [1, 1, 1]
    cell.gain = 2.0
    assert layer(Graph(), x)[0].data.ravel().tolist() == [2, 2, 2]
    cell.counts = True
    with pytest.warns(UserWarning, match="changes `self.steps`"):
        assert layer(Graph(), x)[0].data.ravel().tolist() == [3, 4, 5]


def test_a_cell_may_ask_whether_its_state_is_the_first():
    first = inputs(2, 4)
    assert_same(
        lambda g, x, h: (y := plain(g, x, h) * (2 if h is first else 1), y),
        [W, U], inputs(4, 2, 3), first, is_one_entry=False,
    )  # fmt: skip


def test_an_op_that_draws_in_backward_draws_as_on_the_plain_tape():
    @tape.op
    def noisy(g, x):
        (x,) = g.operands(x)
        return g.record("noisy", x.data * 1, (x,), lambda dy: x.accumulate(dy * g.rng.random(4)))

    assert_same(
        lambda g, x, h: (y := noisy(g, plain(g, x, h)), y),
        [W, U], inputs(4, 2, 3), inputs(2, 4), is_one_entry=False,
    )  # fmt: skip
