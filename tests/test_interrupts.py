"""Ctrl-C at any moment: nothing is left half done, and the next full step is exact."""

import contextlib
import copy
import functools
import gc
import linecache
import signal
import sys
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tape.core import gradients
from tape.core.operators import entered


def is_unguarded(frame):
    """No Python program can guard these, nor the callback of a weak reference."""
    if frame.f_code.co_name in ("__del__", "__enter__", "__exit__", "_resume"):
        return True
    return any(one.f_code.co_filename == weakref.__file__ for one, _ in traceback.walk_stack(frame))


def before_line(count, action):
    """Run `action`, interrupted before its line number `count`. Returns how many lines ran."""
    ran = 0

    def trace(frame, event, _):
        nonlocal ran
        if is_unguarded(frame):
            return None
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not source.startswith(("with ", "try:")):  # signals never come there
            ran += 1
            if ran == count:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        assert 0 < count <= ran  # a recording puts our hook back, which then counts on
    else:
        assert not 0 < count <= ran, "the interrupt was swallowed"
    finally:
        sys.settrace(earlier)
    return ran


def between_lines(make_action, most=100):
    """Yields after each interrupted action: at every line, or at `most` spread over them."""
    make_action()()  # which compiles what it needs
    lines = before_line(0, make_action())
    for count in np.unique(np.linspace(1, lines, most).astype(int)):
        before_line(count, make_action())
        yield


def by_timer(make_action, most=60):
    """The same with a real signal, at moments spread over the time that the action takes."""
    if not hasattr(signal, "setitimer"):
        pytest.skip("there is no timer")
    times = []
    for action in (make_action() for _ in range(3)):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)

    def interrupt(_, frame):
        # Python drops an interrupt that comes while it disposes of an unfinished generator.
        names = [one.f_code.co_name for one, _ in traceback.walk_stack(frame)]
        if names[0] != "by_timer" and "<genexpr>" not in names and not is_unguarded(frame):
            raise KeyboardInterrupt

    for delay in np.linspace(1e-6, min(times), most):
        action, earlier = make_action(), signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            action()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
        signal.signal(signal.SIGALRM, earlier)
        yield


@pytest.fixture(params=[between_lines, by_timer])
def interrupted(request):
    """One of the two, with a check after each interrupt that the process is as it was."""
    gc.collect()
    threshold = gc.get_threshold()

    def is_free():
        with contextlib.ExitStack() as stack:
            if taken := gradients.lock.acquire(blocking=False):
                stack.callback(gradients.lock.release)
            return taken

    def checked(make_action):
        with ThreadPoolExecutor(1) as other:
            for _ in request.param(make_action):
                assert other.submit(is_free).result() and len(entered.get()) == 1
                yield

    yield checked
    gc.collect()
    assert gc.get_threshold() == threshold


class Model(nn.Module):
    """With a sparse table, a strided weight, a frozen one and both kinds of recurrent layer."""

    def __init__(self, rng=0):
        rng = np.random.default_rng(rng)
        self.embed = nn.Embedding(6, 3, sparse=True, rng=rng)
        self.tied = nn.Embedding(4, 3, sparse=True, rng=rng)
        self.cell = nn.Recurrent(nn.RNNCell(3, 3, rng=rng))
        self.lstm = nn.LSTM(3, 3, rng=rng)
        self.gain = Tensor([1, 2, 3], requires_grad=False)
        self.lstm.weight_ih_l0.data = np.asfortranarray(self.lstm.weight_ih_l0.data)

    def forward(self, g, ids):
        y = self.lstm(g, self.cell(g, self.embed(g, ids) + self.tied(g, ids))[0])[0]
        return g.mean(g.linear(y * self.gain, self.tied.weight) ** 2)


IDS = np.array([[1, 2], [1, 3]])


def learn(model, lazy=False):
    with Graph(lazy=lazy) as g:
        g.backward(model(g, IDS))


class Run:
    """A model and its optimizer after one step, to which `rewind` takes them back."""

    def __init__(self, kind=optim.Adam):
        self.model = Model()
        self.optimizer = kind(self.model, lr=0.1)
        learn(self.model)
        self.optimizer.step()
        self.start = self.state()

    def state(self):
        return [self.model.state_dict(), self.optimizer.state_dict()]

    def rewind(self):
        self.model.zero_grad()
        self.model.load_state_dict(self.start[0])
        self.optimizer.load_state_dict(self.start[1])

    def ready(self, action):
        self.rewind()
        learn(self.model)
        return action


def is_same(a, b):
    return all(
        x[key].tobytes() == y[key].tobytes() for x, y in zip(a, b, strict=True) for key in x | y
    )


@pytest.mark.parametrize("how", ["plain", "lazy", "compiled step", "compiled entry"])
def test_after_forward_or_backward_the_next_step_is_exact(interrupted, how):
    run = Run()
    compiled = tape.compile(run.model, strict=True)
    action = {
        "plain": lambda: learn(run.model),
        "lazy": lambda: learn(run.model, lazy=True),
        "compiled step": lambda: compiled(IDS),
        "compiled entry": lambda: learn(compiled),
    }[how]

    def step():
        run.optimizer.zero_grad()
        action()
        run.optimizer.step()
        state = run.state()
        run.rewind()
        return state

    expected = step()
    for _ in interrupted(lambda: action):
        assert is_same(step(), expected)


def test_after_a_recording_a_compiled_function_is_exact(interrupted):
    w, functions = Tensor([1.0, 2.0]), []

    def first_call():
        functions.append(tape.compile(lambda g, x: g.sum(w * w * x), strict=True))
        return lambda: functions[-1](np.float32([3, 4]))

    for _ in interrupted(first_call):
        w.zero_grad()
        assert functions.pop()(np.float32([3, 4])).item() == 19
        assert w.grad.tolist() == [6, 16] and w.data.tolist() == [1, 2]


def test_no_deferred_gradient_comes_back_after_zero_grad(interrupted):
    weights = [Tensor(np.eye(4) + 0.01) for _ in range(30)]
    sgd = optim.SGD(weights)

    def backward():
        g, h = Graph(), np.ones(4)
        for w in weights * 5:
            h = g.matmul(w, h)
        return functools.partial(g.backward, g.sum(h))

    for _ in interrupted(backward):
        sgd.zero_grad()
        assert not gradients.waiting and not any(w.has_grad or w.grad.any() for w in weights)


def in_groups(model, **settings):
    weights = model.parameters()
    groups = [{"params": weights[::2], "momentum": 0.9}, {"params": weights[1::2], "lr": 0.01}]
    return optim.SGD(groups, **settings)


@pytest.mark.parametrize(
    "kind", [optim.Adam, functools.partial(optim.SGD, momentum=0.9), in_groups]
)
def test_a_step_that_is_repeated_moves_each_tensor_once(interrupted, kind):
    run = Run(kind)
    run.ready(run.optimizer.step)()
    expected = run.state()
    for _ in interrupted(lambda: run.ready(run.optimizer.step)):
        assert is_same(run.state(), run.start) or is_same(run.state(), expected)
        run.optimizer.step()
        assert is_same(run.state(), expected)


def test_so_does_a_step_over_many_tensors_that_have_stepped_before(interrupted):
    weights, rounds = [Tensor(np.zeros(300)) for _ in range(50)], []
    adam = optim.Adam(weights, lr=1, eps=0)

    def step():
        rounds.append(None)
        for w in weights:
            w.grad = np.ones(300)
        return adam.step

    for _ in interrupted(step):
        adam.step()
        np.testing.assert_allclose([w.data for w in weights], -len(rounds), 1e-9)


@pytest.mark.parametrize("clip", [optim.clip_grad_norm, optim.clip_grad_value])
def test_clipping_changes_all_gradients_or_none(interrupted, clip):
    run = Run()

    def grads():
        return [{name: w.grad.copy() for name, w in run.model.named_parameters().items()}]

    before = run.ready(grads)()
    clip(run.model, 1e-4)
    after = grads()
    for _ in interrupted(lambda: run.ready(lambda: clip(run.model, 1e-4))):
        assert is_same(grads(), before) or is_same(grads(), after)


@pytest.mark.parametrize("part", [0, 1])
def test_a_load_changes_everything_or_nothing(interrupted, part):
    run = Run()
    target, new = [run.model, run.optimizer][part], Run(optim.Adam)
    new.ready(new.optimizer.step)()
    new.optimizer.lr = 0.5
    state = new.state()[part]
    for _ in interrupted(lambda: run.ready(lambda: target.load_state_dict(state))):
        now = [target.state_dict()]
        assert is_same(now, [run.start[part]]) or is_same(now, [state])


def test_astype_converts_everything_or_nothing(interrupted):
    model = Model()
    learn(model)
    expected = copy.deepcopy(model).parameters()
    for _ in interrupted(lambda: functools.partial(model.astype(np.float32).astype, np.float64)):
        assert len({w.dtype for w in model.parameters()}) == 1
        for w, twin in zip(model.parameters(), expected, strict=True):
            np.testing.assert_allclose(w.grad, twin.grad, 1e-5)


def test_a_schedule_whose_step_is_repeated_moves_once():
    sgd = optim.SGD([Tensor(0)], lr=1)
    schedule = optim.LinearSchedule(sgd, 1000)
    for count in range(1, before_line(0, schedule.step) + 1):
        position = schedule.position
        before_line(count, schedule.step)
        schedule.step()
        assert (schedule.position, sgd.lr) == (position + 1, schedule.lr_at(position + 1))


def test_a_save_leaves_the_old_file_or_the_new_one(interrupted, tmp_path):
    old, new, path = Model(0), Model(1), tmp_path / "model"

    def save():
        tape.save(path, old)
        assert list(tmp_path.iterdir()) == [path]
        return lambda: tape.save(path, new)

    for _ in interrupted(save):
        assert any(is_same([tape.load(path)], [model.state_dict()]) for model in (old, new))


def test_a_step_that_threads_share_moves_each_entry_once_or_none(interrupted, set_threads):
    set_threads(2)
    w = Tensor(np.zeros(1 << 19, np.float32))
    sgd = optim.SGD([w], lr=1)

    def ready():
        w.data[...], w.grad = 0, np.ones(w.shape)
        return sgd.step

    for _ in interrupted(ready):
        assert len(np.unique(w.data)) == 1
        sgd.step()
        assert (w.data == -1).all()
