"""A compiled function does what its Python does, whatever it reads and whatever it changes."""

import argparse
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import importlib.util
import io
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn, optim
from tape.recorder.guard import purity

X = np.float32([1, 2])
RATE = 1.0
THIS = sys.modules[__name__]


def plainly(fn):
    def call(*args):
        with Graph() as g:
            loss = fn(g, *args)
        if not g.finished:
            g.backward(loss)
        return loss

    return call


def history(make, run, calls=6):
    """`make(w)` gives a function of (g, x), and what to do after each call."""
    w = Tensor([3.0, 4.0])
    fn, between = make(w)
    step, found = run(fn), []
    for count in range(calls):
        found += [step(X).item(), *w.grad, *w.data]
        between(count + 2)
    return found


def scaled(read):
    return lambda w: lambda g, x: g.sum(w * x) * read()


@dataclasses.dataclass
class Settings:
    rate: float = 1.0
    steps: int = 0
    loader: object = dataclasses.field(default_factory=itertools.count)

    def __call__(self):
        return self.rate

    def __getitem__(self, _):
        return self.rate

    @property
    def twice(self):
        return 2 * self.rate

    def train(self):
        print(next(self.loader))


class Slotted:
    __slots__ = ("rate",)
    shared = 1.0

    def __init__(self):
        self.rate = 1.0


class Derived(Settings):
    def __call__(self):
        return super().__call__() + 1


class Forwarding:
    def __init__(self):
        self.table = {"rate": 1.0}

    def __getattr__(self, name):
        return self.table[name]


class Attributes(dict):
    def __init__(self):
        self.update(rate=1, unused=np.random.default_rng())

    def __getattr__(self, name):
        return self[name]


def attribute(thing, read, name="rate"):
    """A case in which `read(thing)` depends on one of its attributes."""

    def make(w):
        own = thing()
        setattr(own, name, 1.0)
        return scaled(lambda: read(own))(w), lambda n: setattr(own, name, float(n))

    return make


def item(thing, read, change):
    def make(w):
        own = thing()
        return scaled(lambda: read(own))(w), functools.partial(change, own)

    return make


def rebound_layer(w):
    layer = nn.Linear(2, 1, rng=0)

    def change(n):
        nonlocal layer
        layer = nn.Linear(2, 1, rng=n)

    return lambda g, x: g.sum(layer(g, w * x)), change


def pruned_mask(w):
    class Masked(nn.Module):
        def __init__(self):
            self.mask, self.rng = np.ones((200, 200), np.float32), np.random.default_rng(0)

        def loss(self, g, x):
            return g.sum(w * x) * g.sum(self.mask)

    model = Masked()
    return lambda g, x: model.loss(g, x), lambda n: model.mask.__setitem__((n, 7 * n), 0)


def penalty(w):
    model = nn.Module()
    model.w, model.extra, model.log = w, 0, logging.getLogger()
    fn = lambda g, x: sum(g.sum(p * p) for p in model.parameters())  # noqa: E731
    return fn, lambda n: setattr(model, ["extra", f"new{n}"][n % 2], Tensor(float(n)))


def substituted(w):
    layer = nn.ElementwiseMultiplication(2, "tanh")
    fn = lambda g, x: g.sum(layer.with_parameters({"weight": w * 0.1})(g, x))  # noqa: E731
    return fn, lambda n: setattr(layer, "activation", ["relu", "sigmoid"][n % 2])


def inner_gradient(w):
    own = Settings()
    slope = tape.grad(lambda g, y: g.sum(y**3) * own.rate)
    return lambda g, x: g.sum(slope(g, w * x)), lambda n: setattr(own, "rate", float(n))


def frozen(w):
    other = Tensor([1.0])
    fn = lambda g, x: g.sum(w * x) * len(other) * (1 + other.requires_grad)  # noqa: E731

    def change(n):
        other.data, other.requires_grad = np.ones(n // 2, np.float32), n % 2 == 0

    return fn, change


def with_default(rate=1.0):
    return rate


def in_a_match(own):
    match own:
        case Settings(rate):
            return rate


class Speed(enum.Enum):
    SLOW, FAST = 1, 2


SETTINGS = {
    "a global": attribute(lambda: THIS, lambda _: RATE, "RATE"),
    "a module's attribute": attribute(lambda: THIS, lambda _: THIS.RATE, "RATE"),
    "a dataclass": attribute(Settings, lambda s: s.rate),
    "a namespace": attribute(types.SimpleNamespace, lambda s: s.rate),
    "argparse": attribute(argparse.Namespace, lambda s: s.rate),
    "a slot": attribute(Slotted, lambda s: s.rate),
    "a class": attribute(lambda: Slotted, lambda s: s().shared, "shared"),
    "a function's attribute": attribute(lambda: lambda: 0, lambda f: f.rate),
    "a property": attribute(Settings, lambda s: s.twice),
    "a call": attribute(Settings, lambda s: s()),
    "super": attribute(Derived, lambda s: s()),
    "a subscript": attribute(Settings, lambda s: s[0]),
    "by way of a list": attribute(Settings, lambda s: [s][0].rate),
    "a comprehension": attribute(Settings, lambda s: sum(one.rate for one in [s, s])),
    "a choice": attribute(Settings, lambda s: (s if len(X) else None).rate),
    "a match": attribute(lambda: Settings(loader=None), in_a_match),
    "getattr": attribute(types.SimpleNamespace, lambda s: getattr(s, "ra" + "te".lower())),
    "vars": attribute(types.SimpleNamespace, lambda s: vars(s)["rate"]),
    "a copy": attribute(types.SimpleNamespace, lambda s: copy.copy(s).rate),
    "math": attribute(Settings, lambda s: math.sqrt(s.rate) * np.exp(-s.rate)),
    "a learning rate": attribute(lambda: optim.SGD([Tensor(0)]), lambda sgd: sgd.lr, "lr"),
    "hasattr": item(
        types.SimpleNamespace, lambda s: 1 + hasattr(s, "4"), lambda s, n: setattr(s, str(n), 0)
    ),
    "a method replaced": item(
        lambda: Settings(), lambda s: s.__call__(), lambda s, n: vars(s).update(__call__=lambda: n)
    ),
    "__getattr__": item(Forwarding, lambda s: s.rate, lambda s, n: s.table.update(rate=n)),
    "a default": item(
        lambda: types.FunctionType(with_default.__code__, {}, None, (1,)),
        lambda f: f(),
        lambda f, n: setattr(f, "__defaults__", (n,)),
    ),
    "a list": item(lambda: [1], sum, list.append),
    "a long list": item(
        lambda: [1] * 5000, sum, lambda x, n: x.__setitem__(777 * n, 2) if n < 6 else 0
    ),
    "a nested dict": item(
        lambda: {"a": ({"b": 1},)}, lambda d: d["a"][0]["b"], lambda d, n: d["a"][0].update(b=n)
    ),
    "the order of a dict": item(
        lambda: collections.OrderedDict(a=1, b=2),
        lambda d: next(iter(d.values())),
        lambda d, n: d.move_to_end(next(iter(d))),
    ),
    "a set": item(lambda: {1}, len, set.add),
    "a deque": item(lambda: collections.deque([1], 1), lambda d: d[0], collections.deque.append),
    "an array": item(lambda: np.ones(3), lambda x: x[1], np.ndarray.fill),
    "a partial": item(
        lambda: functools.partial(with_default, rate=1),
        lambda f: f(),
        lambda f, n: f.keywords.update(rate=n),
    ),
    "an enum": item(
        lambda: [Speed.SLOW], lambda x: x[0].value, lambda x, n: x.insert(0, Speed.FAST)
    ),
    "zero's sign": item(
        lambda: [0.0], lambda x: math.copysign(1, x[0]), lambda x, n: x.__setitem__(0, -x[0])
    ),
    "an int for a float": item(
        lambda: [1.0], lambda x: 1 + isinstance(x[0], int), lambda x, n: x.__setitem__(0, 1)
    ),
    "a seed": item(
        lambda: [0],
        lambda x: np.random.default_rng(x[0]).random(),
        lambda x, n: x.__setitem__(0, n),
    ),
    "a field of a format": attribute(types.SimpleNamespace, lambda s: float("{0.rate}".format(s))),  # noqa: UP030, UP032
    "a namespace as a whole": attribute(types.SimpleNamespace, lambda s: float(f"{s}"[-4:-1])),
    "a name with a default": attribute(Settings, lambda s: getattr(s, "rate", 0)),
    "a dict with attributes": item(Attributes, lambda d: d.rate, lambda d, n: d.update(rate=n)),
    "another layer": rebound_layer,
    "a pruned mask": pruned_mask,
    "parameters()": penalty,
    "with_parameters": substituted,
    "an inner gradient": inner_gradient,
    "a tensor that is only looked at": frozen,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_what_it_reads_is_never_stale_and_still_compiles(name):
    expected = history(SETTINGS[name], plainly)
    assert len(set(expected[::5])) > 1
    assert history(SETTINGS[name], functools.partial(tape.compile, strict=True)) == pytest.approx(
        expected
    )


def effect(thing, act):
    """A case in which `act(thing)` changes it, and gives a number."""
    return item(thing, act, lambda *_: None)


def carried(w):
    class Leaky(nn.Module):
        h = 0.0

        def forward(self, g, x):
            self.h = 0.5 * self.h + g.sum(w * x)
            return self.h

    return Leaky(), lambda _: None


def training(w):
    adam = optim.Adam([w], lr=0.1)
    schedule = optim.LinearSchedule(adam, 10)

    def step(g, x):
        adam.zero_grad()
        g.backward(loss := losses.mse(g, w * x, [0, 0]))
        optim.clip_grad_norm([w], 1.0)
        adam.step()
        schedule.step()
        return loss

    return step, lambda _: None


def by_hand(w):
    def step(g, x):
        g.backward(loss := g.sum(w * w * x))
        w.data -= 0.1 * w.grad
        w.zero_grad()
        return loss

    return step, lambda _: None


def count(own):
    own.steps += 1
    return own.steps


def count_globally(_):
    global RATE
    RATE += 1
    return RATE


def count_in_an_array(own):
    own[1] += 1
    return own[1]


def count_finally(own):
    try:
        time.time()
    finally:
        own.steps += 1
    return own.steps


def count_on_exit(own):
    class Counting:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            own.steps += 1

    with Counting():
        time.time()
    return own.steps


def count_in_a_helper(own):
    def note():
        own.append(0)

    try:
        time.time()
    finally:
        note()
    return len(own)


def count_behind_a_handler(own):
    with contextlib.suppress(BaseException):
        time.time()
    return count(own)


def counter():
    steps = 0

    def advance():
        nonlocal steps
        steps += 1
        return steps

    return advance


def reset_rate():
    global RATE
    RATE = 0


EFFECTS = {
    "a carried state": carried,
    "a whole training step": training,
    "an update by hand": by_hand,
    "zero_grad": lambda w: (lambda g, x: (w.zero_grad(), g.sum(w * x))[1], lambda _: None),
    "a counter": effect(Settings, count),
    "a global": effect(reset_rate, count_globally),
    "a variable": effect(counter, lambda advance: advance()),
    "a class": effect(lambda: type("Counted", (), {"steps": 0}), count),
    "an array": effect(lambda: np.zeros(2), count_in_an_array),
    "a list": effect(list, lambda x: x.append(0) or len(x)),
    "a default dict": effect(lambda: collections.defaultdict(int), lambda d: d[len(d)] + len(d)),
    "a bound method": effect(lambda: [*range(9)].pop, lambda pop: pop()),
    "an iterator": effect(lambda: iter(range(9)), next),
    "a generator": effect(lambda: (x for x in range(9)), next),
    "a loader": effect(Settings, lambda s: next(s.loader)),
    "its own generator": effect(lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "NumPy's generator": effect(lambda: np.random.seed(0), lambda _: np.random.rand()),
    "Python's generator": effect(lambda: random.seed(0), lambda _: random.gauss(0, 1)),
    "a file": effect(io.StringIO, lambda file: print(file=file) or file.tell()),
    "a cache": effect(lambda: functools.lru_cache(0)(counter()), lambda f: f()),
    "a hidden function": effect(lambda: np.frompyfunc(counter(), 0, 1), lambda f: f()),
    "finally": effect(Settings, count_finally),
    "__exit__": effect(Settings, count_on_exit),
    "a helper in `finally`": effect(list, count_in_a_helper),
    "a set": effect(lambda: {*range(9)}, lambda s: s.pop()),
    "a generator in a dict": effect(lambda: {0: np.random.default_rng(0)}, lambda d: d[0].random()),
    "a handler": effect(Settings, count_behind_a_handler),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_side_effect_happens_once_at_each_call_and_is_pointed_out_once(name):
    expected = history(EFFECTS[name], plainly)
    with pytest.warns(UserWarning, match=r"runs its Python.*guard\.py, line \d+, ") as caught:
        assert history(EFFECTS[name], tape.compile) == pytest.approx(expected)
    assert len(caught) == 1


@pytest.mark.parametrize("name", EFFECTS)
def test_strict_raises_before_anything_has_changed(name):
    def first_strictly(fn):
        with pytest.raises(tape.CompileError, match=r"guard\.py, line"):
            tape.compile(fn, strict=True)(X)
        return plainly(fn)

    assert history(EFFECTS[name], first_strictly) == history(EFFECTS[name], plainly)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: time.perf_counter_ns() % 1000003,
        lambda: int.from_bytes(os.urandom(3), "big"),
        lambda: eval("random.random()"),
        lambda: nn.Linear(1, 1).weight.item(),
    ],
)
def test_a_draw_from_the_outside_world_is_new_each_time(draw):
    step = tape.compile(lambda g: g.add(draw(), 0), backward=False)
    with pytest.warns(UserWarning, match="runs its Python"):
        assert len({step().item() for _ in range(4)}) == 4


def test_the_warning_names_the_call_and_a_cure():
    step, _ = training(Tensor([1.0, 2.0]))
    with pytest.warns(
        UserWarning, match=r"calls (Optimizer\.)?zero_grad, .*\. Move that"
    ) as caught:
        tape.compile(step)(X)
    assert caught[0].filename == __file__


def test_only_lines_that_run_count(capsys, recordings):
    w, own = Tensor(2.0), Settings()

    @tape.compile
    def step(g):
        if own.rate > 1:
            print("high")
        if not isinstance(own.rate, float):
            raise TypeError(type(own.rate).__name__)
        return w * own.rate

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for own.steps in range(20):
            assert step().item() == 2
    own.rate = 2.0
    with pytest.warns(UserWarning, match="uses `print`"):
        assert [step().item(), step().item()] == [4, 4]
    own.rate = 1.0
    assert step().item() == 2 and capsys.readouterr().out == "high\nhigh\n"
    assert len(recordings) == 3


def test_a_function_that_fills_a_cache_compiles_from_its_second_call():
    w, masks = Tensor([1.0, 2.0]), {}

    @tape.compile
    def step(g, x):
        if len(x) not in masks:
            masks[len(x)] = np.arange(len(x))
        return g.sum(w * x * masks[len(x)])

    with pytest.warns(UserWarning, match="changes `masks`"):
        assert [step(X).item(), step(X).item()] == [4, 4]
    assert "instructions" in str(step)


def test_a_switch_is_recorded_once_for_each_side(recordings):
    w, own = Tensor(2.0), Settings()
    step = tape.compile(lambda g: w * own.rate, strict=True)
    for own.rate in [1.0, 3.0] * 20:
        assert step().item() == 2 * own.rate
    assert len(recordings) == 2


def test_strict_refuses_a_number_that_keeps_changing():
    w, own = Tensor(2.0), Settings()
    step = tape.compile(lambda g: w * own.rate, strict=True)
    with pytest.raises(tape.CompileError, match=r"`own\.rate`, which keeps changing\. Pass"):
        for own.rate in range(50):
            step()


def test_much_data_is_compared_only_if_that_costs_less_than_running():
    w, data = Tensor(2.0), np.zeros(10_000_000)
    for strict in False, True:
        step = tape.compile(lambda g: w * data[-7], strict=strict)
        with contextlib.nullcontext() if strict else pytest.warns(UserWarning, match="more data"):
            for data[-7] in 1, 2:
                assert step().item() == 2 * data[-7]


def test_a_function_may_run_backward_itself_and_still_compile():
    w = Tensor([1.0, 2.0])

    @tape.compile(strict=True)
    def step(g, x):
        g.backward(y := w * x, [1, 10])
        return {"y": y}

    assert [step(X)["y"].data.tolist() for _ in range(2)] == [[1, 4]] * 2
    assert w.grad.tolist() == [2, 40]


@pytest.mark.parametrize("kind", [Tensor, np.float32])
def test_identity_is_kept(kind):
    a, b, own = (kind([1.0, 2.0]) for _ in range(3))

    def fn(g, q, k):
        return g.add(g.sum(q), (q is k) + 10 * (k is own))

    step = tape.compile(fn, backward=False, strict=True)
    calls = [(a, b), (a, a), (a, own), (own, own), (b, a), (b, b)] * 2
    assert [step(*args).item() for args in calls] == [3, 4, 13, 14, 3, 4] * 2


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: isinstance(x, np.ndarray),
        lambda x: isinstance(x, int),
        lambda x: isinstance(x, float),
        lambda x: isinstance(x, Tensor) and x.is_leaf,
        lambda x: isinstance(x, Tensor) and x.name == "x",
        lambda x: np.isscalar(x),
        lambda x: type(x) in (int, Tensor),
        lambda x: hasattr(x, "shape"),
        lambda x: hasattr(x, "__len__"),
        lambda x: isinstance(x, collections.abc.Iterable),
        lambda x: type(x) is tuple,
        lambda x: repr(x).startswith("Traced"),
    ],
)
@pytest.mark.filterwarnings("ignore:tape.compile")
def test_an_argument_is_what_it_seems(ask):
    step = tape.compile(lambda g, x: g.add(0, int(ask(x))), backward=False)
    tensors = Tensor(1), Tensor(1, name="x"), Graph(record=False).neg(1)
    for x in X, 1, 2**70, 1.5, np.float64(1), np.int64(1), True, b"a", 1j, *tensors:
        assert step(x).item() == ask(x), x


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda x: x.append(1)),
        (dict, lambda x: x.update({len(x): 1})),
        (lambda: np.zeros(2), lambda x: x.__iadd__(1)),
        (lambda: np.zeros(()), lambda x: x.__iadd__(1)),
        (Settings, count),
    ],
)
def test_a_change_to_an_argument_is_kept(make, change):
    ours, theirs = make(), make()
    step = tape.compile(lambda g, x: (change(x), g.neg(1))[1], backward=False)
    with pytest.warns(UserWarning, match="runs its Python"):
        for _ in range(3):
            step(ours), change(theirs)
    assert repr(ours) == repr(theirs)


def test_any_object_may_be_an_argument_or_a_result():
    w, first, second = Tensor(2.0), Settings(1.0), Settings(3.0)
    step = tape.compile(lambda g, own: w * own.rate, strict=True)
    assert [step(one).item() for one in (first, second, first)] == [2, 6, 2]
    first.rate = 5.0
    assert step(first).item() == 10
    with pytest.warns(UserWarning, match="returns a Settings"):
        assert tape.compile(lambda g: (w * 1, Settings(7, 0, 0)))()[1].rate == 7


def test_a_debuggers_hook_is_put_back():
    before, hook = sys.gettrace(), lambda *_: None
    sys.settrace(hook)
    try:
        tape.compile(lambda g: g.neg(1), backward=False, strict=True)()
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)


def test_deep_nesting_compiles():
    def fn(g, x):
        y = x
        for _ in range(1500):
            y = g.concat([y, x])
        return g.sum(y)

    assert tape.compile(fn, strict=True)(Tensor([1.0])).item() == 1501


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Linear, "forward"), (Graph, "linear"), (None, "__call__")]
)
def test_a_method_that_is_replaced_later_counts(owner, name, monkeypatch):
    class Own(nn.Linear):
        pass

    layer = Own(2, 1, rng=0)
    step = tape.compile(lambda g, x: g.sum(layer(g, x)), strict=True)
    first, method = step(X).item(), getattr(owner or Own, name)
    monkeypatch.setattr(owner or Own, name, lambda *args: method(*args) * 3)
    assert step(X).item() == pytest.approx(3 * first)


def test_what_another_thread_changes_meanwhile_stays_and_counts(monkeypatch):
    w, own, flags = Tensor(2.0), Settings(), {"gain": 1, "stop": False}

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: (flags.update(stop=True), setattr(own, "rate", 3)))
        thread.start()
        thread.join()

    monkeypatch.setattr("tape.recorder.symbolic_graph.SymbolicGraph.trace_backward", meanwhile)
    monkeypatch.setattr("tape.recorder.guard.builder._PLUMBING", (__name__, "namedtuple_"))
    step = tape.compile(lambda g: w * flags["gain"] * own.rate, backward=False, strict=True)
    assert [step().item(), step().item(), flags["stop"]] == [2, 6, True]


@pytest.mark.parametrize(
    "compute", [lambda n: 1 / n, lambda n: 2**n, lambda n: ~(n > 0), lambda n: 7 // n + (1 << n)]
)
@pytest.mark.filterwarnings("ignore:tape.compile")
def test_a_python_number_has_pythons_arithmetic(compute):
    def outcome(fn, n):
        try:
            return repr(fn(n))
        except ZeroDivisionError:
            return None

    step = tape.compile(lambda g, n: compute(n), backward=False)
    assert [outcome(step, n) for n in (3, 0)] == [outcome(compute, n) for n in (3, 0)]


def test_an_error_that_the_function_catches_does_not_get_past_it():
    w = Tensor([1.0, 2.0])

    @tape.compile
    def step(g, i):
        loss = g.sum(w)
        with contextlib.suppress(IndexError):
            loss = loss + g.sum(w[i])
        return loss

    with pytest.warns(UserWarning, match="catches errors"):
        assert [step(np.array([i])).item() for i in (0, 5)] == [4, 3]


def test_the_modules_that_the_guard_knows_by_name_exist():
    """If one were renamed, the guard would take it for pure, or would no longer follow it."""
    names = [*purity.READING_ATTRIBUTES, *purity.SEARCHING, *purity._IMPURE_MODULES]
    names += [f"tape.{name}" for name in purity._OURS]
    assert [name for name in names if not importlib.util.find_spec(name.rstrip("."))] == []


def test_a_function_or_an_op_that_is_recorded_is_handed_a_graph():
    def fn(g, x):
        return g.mul(x, 1 + isinstance(g, Graph))

    assert tape.compile(fn, strict=True)(Tensor(3.0)).item() == 6
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # that it cannot wait
        assert tape.op(fn)(Graph(lazy=True), Tensor(3.0)).item() == 6
