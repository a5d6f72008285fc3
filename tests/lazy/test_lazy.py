"""A lazy graph gives what the plain tape gives, or an error that names the cause."""

import collections
import copy
import functools
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, losses, nn
from tape.lazy import cache, execution, log, pending, pool
from tape.machine.batch import Batch
from tests.compiler.test_same_results import CELLS, language_model, weighted
from tests.ops.table import CASES, leaves
from tests.programs import Program


def is_pending(y):
    return type(y) is pending.Pending and y.log is not None


def agree(fn, params=(), tolerance=1e-10, **options):
    """`fn(g)` gives a loss and any other tensors. Returns which of them a lazy graph put off."""
    found = []
    for is_lazy in (False, True):
        with Graph(lazy=is_lazy, rng=np.random.default_rng(5), **options) as g:
            ys = leaves(fn(g))
        waited = list(map(is_pending, ys))
        facts = [(y.shape, y.dtype, y.requires_grad) for y in ys]
        if ys[0].requires_grad:
            g.backward(ys[0])
        facts += [[x.has_grad for x in (*params, *ys)], g.rng.random()]
        found.append((facts, [y.data for y in ys] + [x.grad.copy() for x in (*params, *ys)]))
        for x in params:
            x.zero_grad()
    assert found[0][0] == found[1][0]
    for theirs, ours in zip(found[0][1], found[1][1], strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
    return waited


def tensors(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [Tensor(rng.normal(size=shape) / 2, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op_agrees_on_leaves_and_on_pending_results(case, dtype):
    xs = list(map(Tensor, case.arrays(dtype)))

    def fn(g):
        inputs = xs if dtype is np.float32 else [g.neg(g.neg(x)) for x in xs]
        ys = case.run(g, *inputs)
        return weighted(g, ys), *ys

    agree(fn, xs, 2e-5 if dtype is np.float32 else 1e-11)


def test_every_op_can_wait():
    cases = [case for case in CASES if case.inputs]
    waiting = {
        case.op
        for case in cases
        if is_pending(case.run(Graph(lazy=True), *map(Tensor, case.arrays()))[0])
    }
    assert {case.op for case in cases} == waiting


class Branching(Program):
    """Reads values midway, and lets them choose what comes next."""

    def run_step(self, g, step, arguments):
        ys = super().run_step(g, step, arguments)
        if (self.seed + step) % 3 == 0 and ys[0].size and ys[0].data.flat[0] > 0.1234:
            return (g.tanh(ys[0]), *ys[1:])
        return ys


@pytest.mark.parametrize("seed", range(100))
def test_random_programs_that_branch_on_values_agree(seed):
    program = (Branching if seed % 4 else Program)(seed, steps=10)
    xs = list(map(Tensor, program.arrays()))
    agree(lambda g: g.add(program(g, *xs), program(g, *xs)), xs)


@pytest.mark.parametrize("seed", range(40))
def test_random_forests_of_shared_products_agree(seed):
    rng = np.random.default_rng(seed)
    H, dtype = int(rng.choice([1, 5, 17, 70])), [np.float64, np.float32][seed % 2]
    params = w, u, b, table = tensors((H, H), (H, H), (H,), (9, H), dtype=dtype)
    choices = rng.integers(1 << 20, size=(150, 3))

    def fn(g):
        values, mixed = [g.lookup(table, i) for i in range(9)], g.dropout(u, 0.2)
        for kind, i, j in choices:
            x, y = values[i % len(values)], values[j % len(values)]
            steps = [
                lambda x=x: g.matmul(w, x),
                lambda x=x: g.matmul(x, w),
                lambda x=x: g.linear(x, u, b),
                lambda x=x: g.matmul(mixed, x),
                lambda x=x, y=y: g.sum(g.linear(g.stack([x, y, x]), w, b), 0),
                lambda x=x, y=y: g.mul(x, y),
                lambda x=x: g.sum(g.mul(w, x), 1),
                lambda x=x: g.stop_gradient(x),
            ]
            values.append(g.tanh(g.mul(steps[kind % 8](), H**-0.5)))
            if seed % 5 == 0 and kind % 31 == 0:
                assert np.isfinite(values[-1].data).all()
        return weighted(g, values[-30:]), *values[::7]

    agree(fn, params, 1e-10 if dtype is np.float64 else 1e-4)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("cell_class", CELLS)
def test_a_cell_with_tied_weights_dropout_and_a_mask_agrees(cell_class, batch):
    fn, params = language_model(cell_class)
    ids, targets, mask = np.random.default_rng(2).integers(0, 9, (3, 8, *batch))
    assert all(agree(lambda g: fn(g, ids, targets, mask > 1, None), params))


@pytest.fixture
def batches(monkeypatch):
    made = []
    monkeypatch.setattr(cache.Cache.current(True), "history", cache.History())
    monkeypatch.setattr(execution, "Batch", lambda *args: made.append(Batch(*args)) or made[-1])
    return made


def test_independent_products_of_one_weight_run_as_one(batches):
    w, u, out, table = tensors((4, 4), (4, 4), (3, 4), (9, 4))
    g, total = Graph(lazy=True), 0
    for length in (5, 3, 2, 5):
        h = g.lookup(table, 0)
        for t in range(length):
            h = g.tanh(g.add(g.matmul(w, g.lookup(table, t)), g.matmul(u, h)))
            total = g.add(total, losses.cross_entropy(g, g.matmul(out, g.dropout(h, 0.1)), 1))
    g.backward(total)
    (batch,) = batches
    sizes = np.diff(batch._ends)
    assert sorted(sizes[sizes > 1]) == [2, 2, 3, 4, 4, 15, 15]  # u at each step, then w and out


@pytest.mark.parametrize(
    "call",
    [
        lambda g, x: g.add(x, np.ones(4)),
        lambda g, x: g.matmul(x, x),
        lambda g, x: g.lookup(x, 2),
        lambda g, x: g.lookup(x, [0, -1]),
        lambda g, x: g.lookup(x, 1.0),
        lambda g, x: g.lookup(x, 10**30),
        lambda g, x: g.index(x, 2),
        lambda g, x: g.index(x, np.array([0, -3])),
        lambda g, x: g.split(x, 2),
        lambda g, x: g.dropout(x, 1.5),
        lambda g, x: g.clip(x, 1, 0),
        lambda g, x: g.clip(0, x, g.sub(x, 9)),
        lambda g, x: g.add(x, Tensor(np.ones(3, np.float32))),
        lambda g, x: g.add(x, Graph().neg(Tensor(np.ones(3)))),
        lambda g, x: losses.cross_entropy(g, x, [0, 3]),
        lambda g, x: losses.cross_entropy(g, x, [0, 1], mask=[1, -1]),
    ],
)
def test_an_error_is_the_plain_tapes_and_comes_at_the_call(call):
    (w,), messages = tensors((2, 3)), []
    for g in (Graph(), Graph(lazy=True), Graph(lazy=True)):
        x = g.tanh(w)
        g.lookup(x, 1), g.lookup(x, [0, 1]), g.index(x, 1), g.dropout(x, 0.5)  # right ones first
        with pytest.raises(Exception) as caught:
            call(g, x)
        messages.append(repr(caught.value))
        g.backward(g.sum(x))
    assert len(set(messages)) == 1
    assert_allclose(w.grad, 3 / np.cosh(w.data) ** 2)


def test_buffers_that_the_caller_refills_keep_their_values():
    (w,) = tensors((3, 3))

    def fn(g):
        array, ids, numbers = np.zeros(3), np.zeros(2, int), [0.0] * 3
        constant, ys = Tensor(array, requires_grad=False), []
        for i in (0, 1, 2, 0):
            array[:], ids[:], numbers[i], constant.data[:] = i, i, i, i
            ys += [g.matmul(w, array), g.lookup(w, ids), g.mul(w, numbers), g.add(w, constant)]
        return weighted(g, ys), *ys

    assert all(agree(fn, [w]))


def test_one_graph_that_does_not_record_can_serve_between_steps():
    (w,), g = tensors((2, 2, 2)), Graph(lazy=True, record=False)
    for _ in range(3):
        assert_allclose(g.matmul(w, w).data, w.data @ w.data)  # which runs at once
        w.data += 1
        assert_allclose(g.tanh(w).data, np.tanh(w.data))
        w.data += 1


def test_settings_and_modes_are_not_mixed_up():
    (x,) = tensors((4, 4))

    def fn(g):
        ys = [g.sum(x, axis) for axis in (0, 1, None)] + [g.div(1, g.mul(x, z)) for z in (2, 3.0)]
        ys += [g.leaky_relu(x, slope) for slope in (0.1, 0.2)] + [x[1], x[2], x[1:], x[:3], x[0, 1]]
        for g.training in (True, False, True):
            ys += [g.dropout(g.neg(x), p) for p in (0.5, 0, 0.25)]
        ys += [g.stack(g.exp(y) for y in ys[:2]), g.mul(x, x), g.mul(x, g.neg(x))]
        return weighted(g, ys), *ys

    assert all(agree(fn, [x]))


def test_what_no_gradient_reaches_is_passed_over():
    w, unused, x = tensors((3, 3), (3, 3), (3,))

    def fn(g):
        g.matmul(w, g.mul(x, np.nan)), g.matmul(unused, x)
        return g.sum(g.split(g.matmul(w, x), 3)[1])

    agree(fn, [w, unused, x])


def test_freezing_a_result_or_a_weight_counts():
    w, u = tensors((3,), (3,))

    def fn(g):
        u.requires_grad, cut = True, g.tanh(w)
        cut.requires_grad = False
        loss = g.sum(g.mul(g.mul(cut, u), w))
        u.requires_grad = False
        return loss

    agree(fn, [w, u])


@pytest.mark.parametrize(
    ("position", "name", "value", "words"),
    [(0, "data", np.ones(2), "changed shape"), (1, "requires_grad", False, "stop_gradient")],
)
def test_a_result_that_is_changed_after_its_use_stops_backward(position, name, value, words):
    (w,), g = tensors((3,)), Graph(lazy=True)
    ys = [g.tanh(w)]
    assert ys[0].data.all()
    ys.append(g.exp(ys[0]))
    loss = g.sum(ys[1])
    assert loss.item() > 0
    setattr(ys[position], name, value)
    with pytest.raises(RuntimeError, match=words):
        g.backward(loss)


def test_a_sparse_table_with_padding_keeps_its_rows():
    layer = nn.Embedding(6, 3, sparse=True, padding_idx=0, rng=0, dtype=np.float64)

    def fn(g):
        return weighted(g, [layer(g, [1, 0, 1]), layer(g, 4), g.lookup(layer.weight, 2)])

    assert all(agree(fn, [layer.weight]))
    with Graph(lazy=True) as g:
        g.backward(fn(g))
    assert layer.weight.stored().shape == (4, 3)


def test_a_users_op_runs_at_once_unless_it_is_marked():
    (w,) = tensors((3,))

    def cube(g, x):
        (x,) = g.operands(x)
        return g.record("cube", x.data**3, (x,), lambda dy: x.accumulate(3 * x.data**2 * dy))

    def blind(g, x):  # reads no value
        return g.record("blind", np.zeros(3), (x,), x.accumulate)

    def arctan(g, x):  # has no kernel
        (x,) = g.operands(x)
        backward = lambda dy: x.accumulate(np.cos(np.arctan(x.data)) ** 2 * dy)  # noqa: E731
        return g.record("arctan", np.arctan(x.data), (x,), backward)

    marked = [*map(tape.op, (cube, arctan, lambda g, x: g.mul(x, w)))]

    def fn(g):
        ys = [op(g, g.tanh(w)) for op in (cube, blind, *marked)]
        return weighted(g, ys), *ys

    assert agree(fn, [w]) == [True, False, False, True, True, True]


SCALE = 1.0


def test_a_marked_op_follows_what_it_reads_and_keeps_its_effects():
    global SCALE
    calls, x = [], Tensor([1.0, 2.0])
    scaled = tape.op(lambda g, x: g.mul(x, SCALE))
    noting = tape.op(lambda g, x: (calls.append(1), g.mul(x, len(calls)))[1])
    g, ys = Graph(lazy=True), []
    for SCALE in 1.0, 2.0, 1.0:  # noqa: B007
        ys.append(scaled(g, x))
    assert all(map(is_pending, ys)) and [y.data[0] for y in ys] == [1, 2, 1]
    with pytest.warns(UserWarning, match="cannot wait.*changes `calls`") as caught:
        assert [noting(g, x).data[0] for _ in range(4)] == [1, 2, 3, 4]
    assert len(caught) == 1


@pytest.mark.parametrize("used", [0, 1])
def test_a_result_of_a_marked_op_that_is_not_used_adds_nothing(used):
    (w, u), zero = tensors((3, 3), (3, 3)), Tensor(np.zeros(3))

    @tape.op
    def cell(g, x, w, u):
        pair = g.tanh(w @ x), g.sqrt(g.sum((u @ x) ** 2))
        return pair[::-1] if used else pair

    for _ in range(5):
        assert all(agree(lambda g: g.sum(cell(g, g.neg(zero), w, u)[used]), [w, u, zero]))


def test_a_fault_in_the_compiler_is_not_hidden(monkeypatch):
    monkeypatch.setattr("tape.machine.plan.Plan._lay_out", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Graph(lazy=True).tanh(Tensor(np.ones((1, 2, 1, 7, 1))))
    with pytest.raises(ZeroDivisionError):
        tape.compile(lambda g, x: g.sum(x))(Tensor(1.0))


def test_the_winners_of_maxout_wait_too_and_are_an_array():
    g = Graph(lazy=True)
    y, winners = g.maxout([g.neg(Tensor([1.0, -5.0])), Tensor([0.0, 2.0])])
    assert winners.shape == (2,) and isinstance(winners, np.ndarray) and is_pending(y)
    assert (winners + 1).tolist() == [2, 1] and winners[0] == 1 and list(winners) == [1, 0]
    assert g.lookup(np.eye(2), winners).data.tolist() == [[0, 1], [1, 0]]
    assert type(copy.deepcopy(winners)) is np.ndarray and y.data.tolist() == [0, 5]


def test_a_result_that_is_only_weakly_held_is_not_used_again():
    x, g = Tensor([1.0]), Graph(lazy=True)
    dropped = weakref.ref(g.neg(x))
    assert g.tanh(x).data.any() and dropped() is None


def test_a_log_that_is_dropped_keeps_nothing_alive():
    gc.disable()
    try:
        for _ in range(2):  # the first pass may compile, which leaves its frames to the collector
            x, g = Tensor([1.0]), Graph(lazy=True)
            y, alive = g.tanh(g.neg(x)), weakref.ref(x)
            del x, g, y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("k", [0, 2.0, [1, 2, 3]])
def test_a_users_op_may_ask_for_the_type_of_a_python_number(k):
    @tape.op
    def scaled(g, x, k):
        return g.mul(x, 5.0 if isinstance(k, int | float | list) else k)

    y = scaled(Graph(lazy=True), Tensor([1.0, 2.0, 3.0]), k)
    assert is_pending(y) and y.data.tolist() == [5, 10, 15]


def test_numbers_that_never_repeat_are_not_recorded_for_ever(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_VARIANTS", 3)
    scaled = tape.op(lambda g, x, k: g.record("scaled", x.data * float(k), (x,), x.accumulate))
    ys = [scaled(Graph(lazy=True), Tensor(1.0), k / 2) for k in range(5)]
    assert sum(map(is_pending, ys)) == 3
    assert [y.item() for y in ys] == [0, 0.5, 1, 1.5, 2]


@pytest.mark.parametrize("name", ["mul", "linear"])
def test_freezing_between_two_uses_counts_even_if_it_is_undone(name):
    w, v = Tensor([[1.0, 2.0]]), Tensor([3.0, 4.0])
    op = getattr(g := Graph(lazy=True), name)
    first = op(v, w)
    w.requires_grad = False
    second = op(v, w)
    w.requires_grad = True
    with pytest.raises(RuntimeError, match="Unfreeze it after backward"):
        g.backward(g.sum(g.add(first, second)))


def test_inner_gradients_and_compiled_cells_agree():
    cell, (x,) = nn.GRUCell(3, 3, rng=0, dtype=np.float64), tensors((4, 2, 3))
    compiled = tape.compile(cell)
    layer = nn.Recurrent(compiled)

    def inner(g, x):
        return g.sum(g.dropout(cell(g, g.sin(x))[0], 0.3))

    def fn(g):
        y, h = layer(g, g.tanh(x), lengths=[4, 2])
        h = compiled(g, y[0], h)[0]
        return weighted(g, [h, tape.grad(inner)(g, h)])

    agree(fn, [x, *cell.parameters()])
    assert "over time" in str(compiled)


def small_model(g, w, x):
    h = g.tanh(g.matmul(w, x))
    h.name = "h"
    a, b = g.split(h, 2)
    h = a if a.data[0] > b.data[0] else b
    return g.sum(g.mul(g.mul(h, b), 2))


def test_printing_and_drawing_show_each_op_as_on_the_plain_tape():
    texts = []
    for is_lazy in (False, True):
        g = Graph(lazy=is_lazy)
        small_model(g, *tensors((4, 3), (3,)))
        before = len(g), str(g), g.to_dot(), g.to_html()
        g.backward()
        texts.append((*before, str(g)))
        g = Graph(lazy=is_lazy)
        g.backward(small_model(g, *tensors((4, 3), (3,))))
        assert str(g) == texts[0][-1]
    assert texts[0][:3] == texts[1][:3] and texts[0][-1] == texts[1][-1]
    assert texts[0][3].count('"shares"') == texts[1][3].count('"shares"') > 0


def test_stepping_gives_each_ops_share_in_turn():
    seen = []
    for is_lazy in (False, True):
        g, (w, x) = Graph(lazy=is_lazy), tensors((4, 3), (3,))
        steps = g.backward_steps(small_model(g, w, x))
        seen.append([(one.name, one.inputs[0].grad.round(9).tolist()) for one in steps])
    assert seen[0] == seen[1] and len(seen[0]) == 6


def test_the_checker_takes_pending_values_and_checks_a_lazy_graph_inside_an_op():
    w, x = tensors((4, 3), (3,))

    def op(outer, w):
        inner, own = Graph(lazy=True), Tensor(w.data)
        y = small_model(inner, own, x.data)
        inner.backward(y)
        return outer.record("op", y.data, (w,), lambda dy: w.accumulate(dy * own.grad))

    assert tape.gradcheck(op, Graph(lazy=True).tanh(w))


def test_a_pending_result_is_a_tensor_to_everything_else():
    (w,) = tensors((3,))

    def result():
        return Graph(lazy=True, record=False).tanh(w)

    expected = np.tanh(w.data)
    assert (result().shape, len(result()), result().is_leaf) == ((3,), 3, False)
    assert repr(result()) == repr(Graph(record=False).tanh(w))
    assert_allclose(copy.deepcopy(result()).data, expected)
    assert_allclose(Graph().neg(result()).data, -expected)
    assert_allclose(Graph(lazy=True).neg(result()).data, -expected)
    assert_allclose(tape.compile(lambda g, x: -x, backward=False)(result()).data, -expected)
    assert_array_equal(result() > 0, expected > 0)


def test_a_result_keeps_no_history_alive():
    (w,), kept = tensors((3, 1, 7)), []  # a shape whose log no other test has made a plan of
    gc.disable()
    try:
        for _ in range(2):  # the first pass may compile, which leaves its frames to the collector
            g = Graph(lazy=True)
            g.backward(loss := g.sum(g.tanh(w)))
        kept = [weakref.ref(g), weakref.ref(g._entries[0][3]._batch)]
        del g
        assert [one() for one in kept] == [None, None] and loss.data.base is None
    finally:
        gc.enable()


def test_a_long_log_runs_in_parts(batches, monkeypatch):
    monkeypatch.setattr(log, "MOST_SLOTS", 50)
    monkeypatch.setattr(pool, "_idle", collections.deque(maxlen=0))
    monkeypatch.setattr("tape.lazy.plans._SIGHTINGS", 99)
    w, x = tensors((3, 3), (3,))

    def fn(g):
        h = x
        for _ in range(100):
            h = g.add(g.tanh(g.matmul(w, h)), h)
        return g.sum(h)

    agree(fn, [w, x])
    assert 5 <= len(batches) <= 8


def test_memory_is_flat_while_shapes_keep_changing(monkeypatch):
    monkeypatch.setattr(cache, "_MOST", 100)
    (w,), sizes, kind = tensors((3,)), [], type(functools.cache(id))
    bounded = [x for x in gc.get_objects() if type(x) is kind and x.cache_info().maxsize]
    tracemalloc.start()
    try:
        for step in range(1, 301):
            g = Graph(lazy=True)
            g.backward(g.sum(g.mul(np.ones((step, 1)), w)))
            if step % 10 == 0:
                for thing in bounded:  # these have limits of their own, far above ours
                    thing.cache_clear()
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(sizes[20:]) < 2 * max(sizes[:10])
    assert_allclose(w.grad, 300 * 301 / 2)


def test_threads_share_recipes_and_keep_their_own_draws():
    def run(seed):
        w, g = tensors((5, 5))[0], Graph(lazy=True, rng=np.random.default_rng(seed))
        g.backward(
            weighted(g, [g.matmul(w, g.dropout(g.index(w, i % 5), 0.5)) for i in range(200)])
        )
        return w.grad.tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(map(run, range(8)))
