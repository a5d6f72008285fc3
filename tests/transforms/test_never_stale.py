"""What changes between calls is either seen, or refused with the line and the cure."""

import copy
import subprocess
import sys
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn
from tape.sparse import SparseTensor
from tape.transforms.compiling import MOST_PLANS

pytestmark = pytest.mark.filterwarnings("error:tape.compile")
X = np.float32([1, 2])


@pytest.fixture
def w():
    return Tensor([3.0, 4.0])


MISTAKES = {
    "branch on a number": lambda g, w, x, n: w if n > 0 else -w,
    "branch on an array": lambda g, w, x, n: w if x.sum() > 0 else -w,
    "loop count": lambda g, w, x, n: sum(w for _ in range(n)),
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
def test_using_a_value_in_python_is_an_error_that_names_the_line(name, w):
    mistake = MISTAKES[name]
    step = tape.compile(lambda g, x, n: g.sum(mistake(g, w, x, n)))
    with pytest.raises(
        tape.CompileError, match=f"stale.py, line {mistake.__code__.co_firstlineno},"
    ):
        step(X, 1)
    assert not w.grad.any()
    assert type(vars(Tensor)["data"]) is not property


def test_a_caught_exception_cannot_hide_a_use(w):
    def fn(g, n):
        try:
            scale = float(n)
        except Exception:
            scale = 1.0
        return g.sum(w * scale)

    with pytest.raises(tape.CompileError):
        tape.compile(fn)(2)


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


def test_the_function_runs_once_for_each_shape_and_the_cache_is_bounded(w):
    shapes = []

    @tape.compile
    def step(g, x):
        shapes.append(x.shape)
        return g.sum(x) * g.sum(w)

    for size in [1, 1, 2, 1, *range(3, MOST_PLANS + 2), 1, 2]:
        assert step(np.ones(size, np.float32)).item() == 7 * size
    assert shapes == [(size,) for size in [*range(1, MOST_PLANS + 2), 2]]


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


def test_a_users_op_runs_on_the_plain_tape_and_says_so_once(w):
    step = tape.compile(lambda g, scale: g.sum(cube(g, w, scale)))
    with pytest.warns(
        UserWarning, match="plain tape, because the op 'cube' is not marked"
    ) as caught:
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


@dataclass
class Box:
    content: Tensor


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (lambda g, w: w * 2, (), "scalar loss.*backward=False"),
        (lambda g, w: (g.sum(w), Box(w)), (), "cannot return a Box"),
        (lambda g, w: g.backward(g.sum(w)), (), "return the loss"),
        (lambda g, w: g.sum(X), (), "constants alone"),
        (lambda g, w, x: g.vdot(w, x), (np.ones(3),), "vdot: the shapes"),
        (lambda g, w, x: g.sum(w), ({1},), "not set"),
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


def test_a_result_that_the_function_kept_is_a_constant(w):
    kept = []
    tape.compile(lambda g: (kept.append(w * 2), g.sum(w))[1])()
    assert not Graph().tanh(kept[0]).requires_grad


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
