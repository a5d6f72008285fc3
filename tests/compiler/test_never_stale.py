"""What changes between calls is seen. What a recording cannot repeat runs as Python."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn
from tape.compiler.function import MOST_PLANS
from tape.sparse import SparseTensor

pytestmark = pytest.mark.filterwarnings("error:tape.compile")
X = np.float32([1, 2])


@pytest.fixture
def w():
    return Tensor([3.0, 4.0])


MISTAKES = {
    "branch on a number": lambda g, w, x, n: w if n > 0 else -w,
    "branch on an array": lambda g, w, x, n: w if x.sum() > 0 else -w,
    "loop count": lambda g, w, x, n: sum(w for _ in range(n)),
    "repeated list": lambda g, w, x, n: w * len([0] * n),
    "slice bound": lambda g, w, x, n: w[:n],
    "float": lambda g, w, x, n: w * float(x[0]),
    "item": lambda g, w, x, n: w * x[0].item(),
    "to a list": lambda g, w, x, n: w * x.tolist(),
    "numpy function": lambda g, w, x, n: w * np.unique(x),
    "index of a list": lambda g, w, x, n: [w, w][n],
    "index of an array": lambda g, w, x, n: w * X[n],
    "key of a dict": lambda g, w, x, n: {1: w}[n],
    "boolean index": lambda g, w, x, n: w[x > 0],
    "new tensor": lambda g, w, x, n: w * Tensor(x),
    "axis": lambda g, w, x, n: g.sum(w, n - 1),
    "keepdims": lambda g, w, x, n: g.max(w, keepdims=n),
    "shape": lambda g, w, x, n: g.reshape(w, (n, -1)),
    "random shape": lambda g, w, x, n: w * g.random_normal(n),
    "slope": lambda g, w, x, n: g.leaky_relu(w, n),
    "data of a parameter": lambda g, w, x, n: w * w.data,
    "data of a result": lambda g, w, x, n: w * (w * x).data,
    "item of a result": lambda g, w, x, n: w / g.sum(w).item(),
    "truth of a tensor": lambda g, w, x, n: w if g.sum(w) else -w,
    "gradient": lambda g, w, x, n: w * w.grad,
    "another graph": lambda g, w, x, n: w * Graph(record=False).tanh(w),
    "draw": lambda g, w, x, n: w * g.rng.random(),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_using_a_value_in_python_runs_it_or_is_an_error_that_names_the_line(name, w):
    mistake = MISTAKES[name]
    line = f"stale.py, line {mistake.__code__.co_firstlineno},"

    def fn(g, x, n):
        return g.sum(mistake(g, w, x, n))

    with pytest.raises(tape.CompileError, match=line):
        tape.compile(fn, strict=True)(X, 1)
    assert not w.grad.any()
    with Graph(rng=np.random.default_rng(0)) as g:
        g.backward(expected := fn(g, X, 1))
    gradient, w.grad = w.grad.copy(), None
    with pytest.warns(UserWarning, match=line):
        found = tape.compile(fn, rng=np.random.default_rng(0))(X, 1)
    assert (found.item(), *w.grad) == pytest.approx((expected.item(), *gradient))


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_caught_exception_cannot_hide_a_use(caught, w):
    def fn(g, n):
        try:
            scale = float(n)
        except caught:
            scale = 1.0
        return g.sum(w * scale)

    with pytest.warns(UserWarning, match="float"):
        assert tape.compile(fn)(2).item() == 14


def test_arithmetic_on_arguments_is_done_again_at_each_call(w):
    def fn(g, x, ids, scale):
        scale += 1
        kept = (ids != 0).astype(np.float32)
        return g.sum(scale**2 * w * np.sqrt(x) * kept / x.max()) + w[ids[0] % 2], 1 - x

    step = tape.compile(fn)
    for x, ids, scale in ((X, np.array([1, 0]), 1.0), (X * 3, np.array([2, 5]), -0.5)):
        with Graph() as g:
            expected, rest = fn(g, x, ids, scale)
        loss, found = step(x, ids, scale)
        assert loss.item() == pytest.approx(expected.item())
        assert found.tolist() == rest.tolist()


def test_it_is_recorded_once_for_each_shape_and_the_cache_is_bounded(w, recordings):
    step = tape.compile(lambda g, x: g.sum(x) * g.sum(w))
    for size in [1, 1, 2, 1, *range(3, MOST_PLANS + 2), 1, 2]:
        assert step(np.ones(size, np.float32)).item() == 7 * size
    assert len(recordings) == MOST_PLANS + 2


def test_a_parameter_may_be_written_replaced_converted_or_frozen():
    layer = nn.Linear(2, 2, rng=0)
    step = tape.compile(lambda g, x: g.sum(layer(g, x)))
    step(X)
    layer.load_state_dict({"weight": np.ones((2, 2)), "bias": np.zeros(2)})
    assert step(X).item() == 6
    layer.weight.data = np.float32([[1, 2], [3, 4]]).T
    assert step(X).item() == 17
    layer.weight.data[0, 0] = 2
    assert step(X).item() == 18
    layer.astype(np.float64)
    assert step(X).dtype == np.float64
    layer.weight.requires_grad = False
    before = layer.weight.grad.copy()
    step(X)
    assert (layer.weight.grad == before).all()
    assert layer.bias.grad.tolist() == [6, 6]


def test_a_tensor_argument_gets_its_gradient_even_when_it_is_also_closed_over(w):
    step = tape.compile(lambda g, a, b: g.sum(a * b * w))
    step(w, w)
    assert w.grad.tolist() == [27, 48]
    a, b = Tensor([1, 1]), Tensor([2, 2])
    step(a, b)
    assert (a.grad.tolist(), b.grad.tolist()) == ([6, 8], [3, 4])


def test_a_live_result_of_another_graph_is_refused(w):
    step = tape.compile(lambda g, x: g.vdot(w, x))
    g = Graph()
    y = g.tanh(w)
    with pytest.raises(RuntimeError, match="has not run backward"):
        step(y)
    g.backward(g.sum(y))
    assert step(y).item() == pytest.approx(w.data @ y.data)


def test_results_are_copies_and_constants(w):
    Pair = namedtuple("Pair", "x w")
    step = tape.compile(lambda g, pair: (g.vdot(w, pair.x), {"pair": Pair(w * pair.x, w)}))
    _, first = step(Pair(X, None))
    step(Pair(X * 2, None))
    w.data[:] = 0
    assert [y.data.tolist() for y in first["pair"]] == [[3, 8], [3, 4]]
    assert not first["pair"].x.requires_grad


@pytest.mark.parametrize("bad", [3, -1])
def test_ids_and_labels_are_checked_at_every_call_before_any_gradient_changes(bad):
    table = Tensor(np.eye(3))
    step = tape.compile(lambda g, i, label: losses.cross_entropy(g, g.lookup(table, i), label))
    step(0, 1)
    before = table.grad.copy()
    with pytest.raises(IndexError, match=f"lookup: id {bad} is out of range"):
        step(bad, 1)
    with pytest.raises(IndexError, match=f"label {bad} is out of range"):
        step(0, bad)
    with pytest.raises(TypeError, match="integer"):
        step(0.0, 1)
    assert (table.grad == before).all()


def test_a_losses_domain_is_checked_at_every_call(w):
    step = tape.compile(lambda g, y: losses.hinge(g, w, g.neg(y)))
    step(np.float32([1, -1]))
    before = w.grad.copy()
    with pytest.raises(ValueError, match="hinge"):
        step(np.float32([1, 0]))
    assert (w.grad == before).all()


def test_a_dropout_rate_that_is_an_argument_is_read_at_each_call():
    step = tape.compile(lambda g, p: g.dropout(np.ones(200), p), backward=False, training=True)
    assert [set(step(p).data) for p in (0.0, 0.5, 1.0)] == [{1}, {0, 2}, {0}]
    assert (step(0.5).data != step(0.5).data).any()
    with pytest.raises(ValueError, match="dropout"):
        step(1.5)


def cube(g, x, scale):
    x, scale = g.operands(x, scale)

    def backward(dy):
        x.accumulate(3 * scale.data * x.data**2 * dy)

    return g.record("cube", scale.data * x.data**3, (x, scale), backward)


def test_an_unmarked_op_runs_and_says_so_once(w):
    step = tape.compile(lambda g, scale: g.sum(cube(g, w, scale)))
    with pytest.warns(UserWarning, match="the op 'cube' is not marked") as caught:
        assert [step(scale).item() for scale in (1.0, 2.0, 3)] == [91, 182, 273]
    assert len(caught) == 1
    assert w.grad.tolist() == [162, 288]
    assert "'cube'" in str(step)


def test_float64_arithmetic_is_not_rounded_to_a_float32_plan(w):
    step = tape.compile(lambda g, t: g.vdot(w, g.sub(t, 1e9)))
    assert step(np.array([1e9 + 1, 1e9 + 2])).item() == 11


def test_a_sparse_table_gets_its_rows():
    table = SparseTensor(np.ones((4, 2)))
    step = tape.compile(lambda g, ids: g.sum(g.lookup(table, ids)))
    sgd = tape.optim.SGD([table], lr=1)
    for ids in ([1, 1], [1, 3]):
        step(ids)
        assert table._grad is None
        sgd.step()
    assert table.data[:, 0].tolist() == [1, -2, 1, 0]


def test_calls_from_several_threads_lose_nothing(w):
    step = tape.compile(lambda g, x: g.vdot(w, x))
    threads = [threading.Thread(target=lambda: [step(X) for _ in range(200)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert w.grad.tolist() == [600, 1200]


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (lambda g, w: w * 2, (), "scalar loss.*backward=False"),
        (lambda g, w: g.sum(X), (), "constants alone"),
        (lambda g, w, x: g.vdot(w, x), (np.ones(3),), "vdot: the shapes"),
    ],
)
def test_other_mistakes_are_named(fn, args, message, w):
    with pytest.raises((tape.CompileError, ValueError, TypeError), match=message):
        tape.compile(fn)(w, *args)
    assert not w.grad.any()


def test_printing_shows_the_plan(w):
    step = tape.compile(lambda g, x, scale=2.0: g.sum(g.tanh(w * x)) * scale)
    assert "not called yet" in str(step)
    step(X, scale=2.0)
    assert "(float32[2], float)" in str(step)
    assert "tanh_slope" in str(step)


def test_a_script_too_is_told_its_line(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import tape\nw = tape.Tensor(1)\ntape.compile(lambda g: w * w.item())()\n")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "script.py, line 3, uses the value of a tensor" in done.stderr


def test_switches_names_and_defaults_may_be_branched_on(w):
    @tape.compile
    def step(g, x, negate=False, *, how="sum"):
        y = getattr(g, how)(w * copy.copy(x))
        return -y if negate is True else y

    found = [step(X), step(X, True), step(X, how="max"), step(how="max", x=X * 2, negate=True)]
    assert [y.item() for y in found] == [11, -11, 8, -16]


@pytest.mark.parametrize("record", [True, False])
def test_a_closed_over_result_is_not_frozen(record, w):
    scaled = tape.compile(lambda g, x: g.vdot(encoded, x))
    found = []
    with pytest.warns(UserWarning, match="closes over an op's result"):
        for scale in (1, 2):
            g = Graph(record=record)
            encoded = g.mul(w, scale)
            found.append(scaled(g, X).item())
    assert found == [11, 22]


class Model(nn.Module):
    def __init__(self, seed):
        self.layer = tape.compile(nn.Linear(2, 1, rng=seed))

    @tape.compile
    def step(self, g, x):
        return g.sum(self.layer(g, x))


def test_a_module_keeps_its_compiled_parts_and_each_copy_has_its_own():
    first, second = Model(0), Model(1)
    assert list(first.state_dict()) == ["layer.weight", "layer.bias"]
    assert first.step(X).item() != second.step(X).item()
    third = copy.deepcopy(first)
    third.step(X)
    assert first.parameters()[1].grad.tolist() == [1]
    assert third.parameters()[1].grad.tolist() == [2]


class Leaky(nn.Module):
    def __init__(self):
        self.w, self.leak, self.scales, self.mask = Tensor(2.0), 1.0, [1.0], np.ones(())

    def forward(self, g):
        return self.w * self.leak * self.scales[0] * self.mask


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "w", Tensor(1.0)),
        lambda m: setattr(m, "leak", 0.5),
        lambda m: m.scales.insert(0, 0.5),
        lambda m: m.mask.fill(0.5),
    ],
)
def test_a_change_to_a_module_that_was_called_is_seen(change, recordings):
    module = Leaky()
    step = tape.compile(lambda g: module(g))
    module.leak = float("1.0")
    assert [step().item(), step().item()] == [2, 2]
    module.leak = float("1.0")  # another object, but the same number
    step()
    assert len(recordings) == 1
    change(module)
    assert step().item() == 1


def test_a_module_that_changes_at_every_call_is_pointed_out_and_recorded_no_more(recordings):
    module = Leaky()
    step = tape.compile(module)
    with pytest.warns(UserWarning, match="`self.leak`, which keeps changing"):
        for module.leak in range(1, 100):
            assert step().item() == 2 * module.leak
    assert len(recordings) < 12


def test_a_copy_of_a_module_compiles_its_own_lambda():
    class Squaring(nn.Module):
        def __init__(self):
            self.w = Tensor(2.0)
            self.f = tape.compile(lambda g: self.w * self.w)

    first = Squaring()
    first.f()
    second = copy.deepcopy(first)
    second.w.data[...] = 5
    assert (first.f().item(), second.f().item()) == (4, 25)


def test_a_subclass_may_override_a_compiled_method():
    class Base(nn.Module):
        @tape.compile(backward=False)
        def f(self, g):
            return g.add(1, 2)

    class Derived(Base):
        def f(self):
            return 10 * super().f().item()

    derived = Derived()
    assert [derived.f() for _ in range(3)] == [30, 30, 30]


def test_a_shallow_copy_has_methods_of_its_own():
    first = Model(0)
    first.step(X)
    second = copy.copy(first)
    second.layer = nn.Linear(2, 1, rng=1)
    assert second.step(X).item() == Model(1).step(X).item()


@tape.compile(backward=False)
def doubled(g, x):
    return g.mul(x, 2)


def test_a_function_at_the_top_of_a_module_pickles():
    assert pickle.loads(pickle.dumps(doubled))(X).data.tolist() == [2, 4]


def test_a_call_leaves_the_collector_as_it_was(w):
    before, step = gc.get_threshold(), tape.compile(lambda g: g.sum(w))
    step()
    assert gc.get_threshold() == before


def test_tensors_may_be_compared_and_ops_called_as_functions(w):
    step = tape.compile(lambda g: g.sum(g.where(w > 3.5, tape.ops.tanh(g, w), 0)))
    assert step().item() == pytest.approx(np.tanh(4))
    w.data[...] = 5, 0
    assert step().item() == pytest.approx(np.tanh(5))


def test_a_marked_op_compiles(w):
    step = tape.compile(lambda g, scale: g.sum(tape.op(cube)(g, w, scale * X)))
    assert [step(scale).item() for scale in (1.0, 2.0)] == [155, 310]
    assert w.grad.tolist() == [81, 288]


def test_a_marked_op_may_draw_from_the_graphs_generator(w):
    @tape.op
    def shaken(g, x):
        (x,) = g.operands(x)
        noise = g.rng.random(x.shape, np.float32)
        return g.record("shaken", x.data * noise, (x,), lambda dy: x.accumulate(noise * dy))

    step = tape.compile(lambda g: g.sum(shaken(g, w)), rng=np.random.default_rng(0))
    step(), step()
    assert w.grad == pytest.approx(np.random.default_rng(0).random((2, 2), np.float32).sum(0))


def test_a_marked_op_that_cannot_be_traced_is_named(w):
    @tape.op
    def opaque(g, x):
        (x,) = g.operands(x)
        return g.record("opaque", np.asarray(x.data) * 1, (x,), x.accumulate)

    with pytest.raises(tape.CompileError, match=r"'opaque'.*np\.asarray"):
        tape.compile(lambda g: g.sum(opaque(g, w)), strict=True)()


@pytest.mark.parametrize("mark", [tape.op, lambda op: op])
def test_an_op_that_skips_operands_runs_as_python(mark, w):
    @mark
    def triple(g, x):
        return g.record("triple", 3 * x.data, (x,), lambda dy: x.accumulate(3 * dy))

    with pytest.warns(UserWarning, match="runs its Python.*'triple'"):
        tape.compile(lambda g: g.sum(triple(g, w)))()
    assert w.grad.tolist() == [3, 3]


def test_a_stopped_recording_leaves_no_stand_in_in_a_module(w):
    class Stateful(nn.Module):
        h = 1.0

        def forward(self, g):
            self.h = w * self.h
            return g.sum(cube(g, self.h, X))

    with pytest.warns(UserWarning, match="runs its Python"):
        assert tape.compile(Stateful())().item() == 155


def test_long_chains_on_arguments_record_without_blowing_up(w):
    def fn(g, s, ids):
        alive = ids[0] != 0
        for t in range(300):
            s, alive = s * s * 0 + s, alive & (ids[t] != 0)
        return g.sum(w * s * alive)

    ids = np.ones((300, 2), int)
    ids[200, 0] = 0
    assert tape.compile(fn)(2.0, ids).item() == 8


@pytest.mark.parametrize("kind", [Tensor, np.asarray])
def test_indexing_a_table_at_each_step_costs_the_rows_used(kind, w):
    table = kind(np.ones((20_000, 64), np.float32))
    step = tape.compile(lambda g, ids: sum(g.sum(g.index(table, i)) for i in ids) * w[0])
    tracemalloc.start()
    try:
        assert step(np.arange(30)).item() == 30 * 64 * 3
        assert tracemalloc.get_traced_memory()[1] < 6 * 20_000 * 64 * 4
    finally:
        tracemalloc.stop()


def test_a_dropped_plan_is_freed_at_once(w):
    for _ in range(2):  # the first pass may compile, which leaves its frames to the collector
        step = tape.compile(lambda g, x: g.sum(g.dropout(x, 0.5)) * g.sum(w))
        step(np.ones(100, np.float32))
    arena = weakref.ref(next(iter(step._plans.values())).kept[0].executable._arena)
    gc.disable()
    try:
        for size in range(1, MOST_PLANS + 1):
            step(np.ones(size, np.float32))
        assert arena() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_that_is_forked_while_another_thread_records_can_record(fresh_python):
    script = """
        import gc, os, signal, threading, warnings, tape
        from tape.recorder.guard.builder import GuardBuilder

        warnings.simplefilter("ignore", DeprecationWarning)
        w, inside, forked = tape.Tensor(2.0), threading.Event(), threading.Event()
        step, turn = tape.compile(lambda g: w * w), GuardBuilder.turn_to_closures
        GuardBuilder.turn_to_closures = lambda *args: (inside.set(), forked.wait(), turn(*args))
        (thread := threading.Thread(target=step)).start()
        inside.wait()
        if not os.fork():
            signal.alarm(120)
            GuardBuilder.turn_to_closures = turn
            print(step().item(), gc.isenabled(), flush=True)
            os._exit(0)
        os.wait(), forked.set(), thread.join()
    """
    assert fresh_python(script) == "4.0 True"
