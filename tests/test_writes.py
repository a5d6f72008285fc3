"""After any write to `.data`, a result is that of the values that the op saw, or an error."""

import copy
import pickle

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tape.core import lending

SIZES = [2, 5000, 300_000]


def last_through_a_view(w):
    w.data[-1:][...] = 7


def in_place(w):
    w.data -= 1


WRITES = {
    "-=": in_place,
    "=": lambda w: setattr(w, "data", w.data + 1),
    "one entry": lambda w: w.data.__setitem__(len(w) // 2, 7),
    "a view": last_through_a_view,
    "two entries swapped": lambda w: w.data.__setitem__([0, 1], w.data[[1, 0]]),
    "a shallow copy": lambda w: in_place(copy.copy(w)),
    "an optimizer": lambda w: (setattr(w, "grad", w.data), optim.SGD([w], lr=1).step()),
}


def square(g, w):
    return g.sum(g.mul(w, w))


KINDS = {
    "plain": (Graph, square),
    "lazy": (lambda: Graph(lazy=True), square),
    "lazy, and read": (lambda: Graph(lazy=True), lambda g, w: [y := square(g, w), y.item()][0]),
    "compiled": (Graph, tape.compile(square, strict=True)),
}


def weight(size):
    return Tensor(np.arange(size) % 3 + 1.0)


def assert_right_or_refused(g, loss, w, expected):
    w.zero_grad()
    try:
        g.backward(loss)
    except RuntimeError as error:
        assert "written to" in str(error) or "optimizer step" in str(error)
        assert not w.has_grad
    else:
        assert (w.grad == expected).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_before_backward(kind, write, size):
    w, g = weight(size), KINDS[kind][0]()
    loss, seen = KINDS[kind][1](g, w), weight(size).data
    WRITES[write](w)
    assert loss.item() == seen @ seen
    assert_right_or_refused(g, loss, w, 2 * seen)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("alias", ["the array", "a view", "a buffer that was assigned"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_between_two_uses_through_an_alias_taken_earlier(kind, alias, undone, size):
    w, g, seen = weight(size), KINDS[kind][0](), weight(size).data
    if alias == "a buffer that was assigned":
        held = np.concatenate([[0], seen])
        w.data = held[1:]
    else:
        held = w.data if alias == "the array" else w.data[-1:]
    first = KINDS[kind][1](g, w)
    held[-1] += 1
    second, changed = KINDS[kind][1](g, w), np.append(seen[:-1], seen[-1] + 1)
    held[-1] -= undone
    assert (first.item(), second.item()) == (seen @ seen, changed @ changed)
    assert_right_or_refused(g, g.add(first, second), w, 2 * seen + 2 * changed)


@pytest.mark.parametrize("kind", KINDS)
def test_reading_and_a_change_that_no_op_saw_are_no_error(kind):
    w, g = weight(5000), KINDS[kind][0]()
    loss, kept = KINDS[kind][1](g, w), w.data
    w.data = kept + 1
    w.data = kept
    kept += 1
    kept -= 1
    g.backward(loss)
    assert (w.grad == 2 * kept).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_a_write_to_a_result_or_to_a_carried_state(lazy):
    w, g = Tensor([1.0, 2.0]), Graph(lazy=lazy)
    y = g.exp(w)
    loss = g.sum(y)
    y.data *= 2
    assert_right_or_refused(g, loss, w, g.exp(w).data)
    for size in SIZES:
        w, state, g = weight(size), Graph(record=False).neg(weight(size)), Graph(lazy=lazy)
        loss = g.sum(g.mul(w, state))
        state.data[...] = 0
        assert_right_or_refused(g, loss, w, -weight(size).data)


def test_a_weight_that_grad_holds_constant_is_watched_too():
    w = Tensor([1.0, 2.0], dtype=float)

    def fn(g, x):
        y = g.sum(x * w)
        w.data[0] = 5
        return y

    with pytest.raises(RuntimeError, match="written to"):
        tape.grad(fn)([1.0, 1.0])


@pytest.mark.parametrize("rows", [10, 100_000])
@pytest.mark.parametrize("record", [True, False])
def test_pending_lookups_see_the_rows_of_their_calls(rows, record):
    table, g = nn.Embedding(rows, 4, rng=0), Graph(lazy=True, record=record)
    before, y = table.state_dict()["weight"][7], table(g, 7)
    table.weight.data[7] = 0
    zeros = table(g, 7)
    table.load_state_dict({"weight": np.ones((rows, 4))})
    ones = table(g, 7)
    assert (y.data == before).all() and not zeros.data.any() and ones.data.all()


def test_nothing_is_checked_unless_an_alias_is_alive_and_backward_needs_the_values(monkeypatch):
    checked, fingerprint = [], lending.fingerprint
    monkeypatch.setattr(lending, "fingerprint", lambda x: checked.append(x) or fingerprint(x))
    w, table = weight(50_000), Tensor(np.ones((9, 9)))
    table.data = pretrained = np.ones((9, 9))
    look_up = tape.compile(lambda g, i: g.sum(g.lookup(table, i)))
    for step in in_place, WRITES["="], lambda w: None:
        step(w)
        for w in w, pickle.loads(pickle.dumps(w, 5)), copy.deepcopy(w):  # noqa: B020
            g = Graph()
            g.backward(g.add(square(g, w), g.add(g.sum(g.lookup(table, 1)), look_up(g, 2))))
    assert not checked and table.data is pretrained
    alias = w.data
    square(Graph(), w)
    assert checked and all(np.shares_memory(values, alias) for values in checked)


def test_reshaping_the_array_in_place_is_refused():
    w = weight(4)
    w.data.dtype = np.int64
    with pytest.raises(RuntimeError, match="changed in place"):
        Graph().tanh(w)


def test_the_checksum_sees_each_bit_and_each_move():
    values = np.random.default_rng(0).random(2001, np.float32)
    seen = {lending.fingerprint(values)}
    for at in range(0, 2001, 50):
        for bit in range(32):
            changed = values.copy()
            changed.view(np.uint32)[at] ^= 1 << bit
            seen.add(lending.fingerprint(changed))
    seen |= {lending.fingerprint(np.roll(values, shift)) for shift in range(1, 100)}
    assert len(seen) == 1 + 41 * 32 + 99


@pytest.mark.parametrize("lazy", [False, True])
def test_a_write_from_a_closure_is_noticed(lazy):
    w, g = Tensor([1.0, 2.0]), Graph(lazy=lazy)
    h = g.mul(w, w)
    y = g.record("hook", h.data.copy(), (h,), lambda dy: (in_place(w), h.accumulate(dy)))
    with pytest.raises(RuntimeError, match="written to"):
        g.backward(g.sum(y))
