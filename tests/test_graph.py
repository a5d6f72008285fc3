"""The graph's rules: what backward computes, what it refuses, and what it keeps alive."""

import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tape import Graph, Tensor, nn, optim

# Making a graph


def test_training_defaults_to_recording():
    graphs = Graph(), Graph(record=False), Graph(training=False), Graph(record=False, training=True)
    assert [(g.recording, g.training) for g in graphs] == [(1, 1), (0, 0), (1, 0), (0, 1)]


def test_randomness_comes_from_the_graphs_own_generator():
    rng, state = np.random.default_rng(0), np.random.get_state()
    assert Graph(rng=rng).rng is rng
    first, second = (Graph(rng=rng).dropout(np.ones(100), 0.5).data for _ in range(2))
    assert (first != second).any()
    g = Graph()
    assert g.rng is g.rng
    assert (g.random_normal(9).data != Graph().random_normal(9).data).any()
    np.testing.assert_equal(np.random.get_state(), state)  # most draws move only its position


@pytest.mark.parametrize("seed", [0, np.random.RandomState(0)], ids=["number", "RandomState"])
def test_a_bare_seed_is_refused(seed):
    with pytest.raises(TypeError, match="default_rng"):
        Graph(rng=seed)


def test_a_graph_lists_its_entries_and_is_true_when_empty():
    x, g = Tensor([1, 2]), Graph()
    assert g
    assert len(g) == 0
    y = g.tanh(x)
    halves = g.split(y, 2)
    first, second = g
    assert (len(g), first.name, second.name) == (2, "tanh", "split")
    assert first.inputs[0] is x
    assert first.outputs[0] is y is second.inputs[0]
    assert list(map(id, second.outputs)) == list(map(id, halves))


# What backward computes


@pytest.mark.parametrize("order", [1, -1])
def test_a_value_with_two_uses_gets_both_shares(order):
    x = Tensor([1, 2])
    with Graph() as g:
        h = 2 * x
        g.add(*[use() for use in [lambda: g.sum(h * h), lambda: h[0]][::order]])
    g.backward()
    assert (x.grad.tolist(), h.grad.tolist()) == ([10, 16], [5, 8])


def test_a_leafs_gradient_adds_up_across_graphs_until_it_is_cleared():
    x, found = Tensor(1), []
    for step in range(3):
        g = Graph()
        g.backward(g.mul(x, 3))
        found.append(float(x.grad))
        if step == 1:
            x.zero_grad()
    assert found == [3, 6, 3]


def test_gradients_share_no_memory_with_each_other_or_the_caller():
    a, b, g, dy = Tensor([1, 2]), Tensor([3, 4]), Graph(), np.ones(2, np.float32)
    y = g.add(a, b)
    g.backward(y, dy)
    a.grad[...] = y.grad[...] = 0
    assert b.grad.tolist() == dy.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("looking", [False, True])
def test_ops_that_do_not_lead_to_the_output_contribute_nothing(looking):
    x = Tensor([0, -1])
    with Graph() as g:
        before, y, after = g.sqrt(x), g.sum(3 * x), g.split(g.log(x), 2)
        beyond = y * np.nan
    if looking:
        assert not any(one.grad.any() for one in (x, before, y, *after, beyond))
    g.backward(y)
    assert x.grad.tolist() == [3, 3]


def test_stop_gradient_cuts_one_path_only():
    x = Tensor(3)
    with Graph() as g:
        g.backward(x * g.stop_gradient(x))
    assert x.grad == 3


def test_a_tape_of_100_000_entries_needs_no_recursion():
    x = y = Tensor(0)
    g = Graph()
    for _ in range(100_000):
        y = g.add(y, 1)
    g.backward(y)
    del g
    assert (y.item(), x.grad) == (100_000, 1)


# Where backward starts


def test_backward_finds_the_one_unused_scalar():
    x, g = Tensor([1, 2]), Graph()
    g.tanh(x)
    g.mul(g.sum(g.split(x, 2)[0]), 2)  # the other piece has one entry, but is no loss
    g.backward()
    assert x.grad.tolist() == [2, 0]


@pytest.mark.parametrize("shapes", [[(), (), ()], [(1,), (1,)], [(), (1,)]])
def test_losses_that_were_never_added_up_are_an_error(shapes):
    x, g = Tensor(1), Graph()
    for shape in shapes:
        g.reshape(x, shape)
    with pytest.raises(ValueError, match="add them up"):
        g.backward()


def test_a_refused_backward_changes_nothing_and_can_be_corrected():
    x, g, other = Tensor([1, 2]), Graph(), Graph()
    y = g.mul(x, 3)
    for args, error, words in [
        ((), ValueError, "no unused scalar"),
        ((y,), ValueError, "not a scalar"),
        ((y, [1]), ValueError, r"\(1,\).*\(2,\)"),
        ((y.data,), TypeError, "must be a Tensor"),
        ((x, [1, 1]), ValueError, "a leaf"),
        ((other.sum(x),), ValueError, "another graph"),
        ((g.sum(x.data),), ValueError, "constants alone"),
    ]:
        with pytest.raises(error, match=words):
            g.backward(*args)
    g.backward(y, [1, 2])
    assert x.grad.tolist() == [3, 6]


def test_a_second_backward_is_an_error():
    x, g = Tensor(1), Graph()
    y = g.mul(5, g.mul(3, x))
    g.backward(y)
    for output in (y, None, g.neg(x)):
        with pytest.raises(RuntimeError, match="new Graph"):
            g.backward(output)
    assert x.grad == 15


def test_a_graph_that_did_not_record_has_no_backward():
    g = Graph(record=False)
    with pytest.raises(RuntimeError, match="record=False"):
        g.backward(g.neg(Tensor(1)))


# Weights that change under a graph


def test_a_step_between_forward_and_backward_is_an_error():
    w, g = Tensor(2, name="w"), Graph()
    loss = g.mul(w, w)
    w.grad = 1
    optim.SGD([w], lr=0.1).step()
    with pytest.raises(RuntimeError, match=r"changed w .* since mul .* before the step"):
        g.backward(loss)
    assert w.grad == 0


def test_a_load_between_forward_and_backward_is_an_error():
    layer, g = nn.Linear(2, 2, rng=0), Graph()
    loss = g.sum(layer(g, [1, 2]))
    layer.load_state_dict(nn.Linear(2, 2, rng=1).state_dict())
    with pytest.raises(RuntimeError, match="weight load"):
        g.backward(loss)


def test_a_step_on_other_tensors_or_before_first_use_is_fine():
    w, other, g = Tensor(2), Tensor(1), Graph()
    square = g.mul(w, w)
    other.grad = 1
    optim.SGD([other], lr=0.5).step()
    g.backward(g.mul(square, other))
    assert (w.grad, other.grad) == (2, 4)


def test_unfreezing_a_weight_between_forward_and_backward_is_an_error():
    x, critic, g = Tensor(2), Tensor(3, requires_grad=False), Graph()
    y = g.mul(x, critic)
    critic.requires_grad = True
    with pytest.raises(RuntimeError, match="requires_grad"):
        g.backward(y)
    assert critic.grad == 0


def test_nothing_derived_from_a_weight_outlives_a_call():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(4, 8, 5)), Tensor(rng.normal(size=(5, 5)))

    def results(w):
        g = Graph()
        ys = g.rnn(x, w, w)[0], g.linear(x, w), g.matmul(w, x[0, 0])
        return np.concatenate([y.data.ravel() for y in ys])

    results(weight)
    weight.data -= 0.5
    assert_array_equal(results(weight), results(Tensor(weight.data)))


# Results on other graphs


@pytest.mark.parametrize("use", [Graph.mul, lambda g, *xs: g.record("mine", np.ones(()), xs, None)])
def test_a_result_cannot_join_a_second_graph_before_its_own_has_run_backward(use):
    w = Tensor(3)
    y = Graph().mul(w, w)
    with pytest.raises(RuntimeError, match="another graph"):
        use(Graph(), y, w)


def test_a_result_may_be_looked_at_on_a_graph_that_does_not_record():
    w, g = Tensor(3), Graph()
    y = g.mul(w, w)
    assert Graph(record=False).mul(y, w).item() == 27
    g.backward(y)
    assert w.grad == 6


@pytest.mark.parametrize("record", [True, False])
def test_results_of_a_finished_graph_are_constants(record):
    w, first, second = Tensor(3), Graph(record=record), Graph()
    y = first.mul(w, w)
    if record:
        first.backward(y)
        w.zero_grad()
    kept = float(y.grad)
    assert not second.tanh(y).requires_grad
    second.backward(second.mul(y, w))
    assert (w.grad, y.grad) == (9, kept)


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_result_keeps_neither_its_graph_nor_earlier_values_alive(no_cycle_collector):
    for _ in range(2):  # the first pass may compile, which leaves its frames to the collector
        with Graph() as g:
            h = g.tanh(Tensor([1, 2]))
            y = g.sum(h)
        g.backward(y)
    alive = weakref.ref(g), weakref.ref(h)
    del g, h
    assert [one() is None for one in alive] == [True, True]


def test_training_with_a_carried_state_has_flat_memory(no_cycle_collector):
    rng = np.random.default_rng(0)
    weights = [Tensor(rng.normal(0, 0.1, shape)) for shape in [(128, 8), (128, 32), (5, 32)]]
    adam, x, state = optim.Adam(weights), rng.normal(size=(20, 8, 8)), None

    def train(steps):
        nonlocal state
        for _ in range(steps):
            with Graph() as g:
                y, state = g.lstm(x, *weights[:2], state=state)
                loss = g.sum(weights[2] @ y[0, 0]) + g.mean(g.linear(y, weights[2]) ** 2)
            g.backward(loss)
            adam.step()
        return tracemalloc.get_traced_memory()[0]

    train(3)
    tracemalloc.start()
    try:
        early, late = train(20), train(200)
    finally:
        tracemalloc.stop()
    assert late - early < 200_000  # one step's values take more than this


# A user's ops


def scaled_cube(g, x, scale):
    x, scale = g.operands(x, scale)

    def backward(dy):
        x.accumulate(3 * scale.data * x.data**2 * dy)
        scale.accumulate(x.data**3 * dy)

    return g.record("scaled_cube", scale.data * x.data**3, (x, scale), backward)


def test_a_users_op_gets_constants_and_inference_for_free():
    x, scale, g = Tensor([1, 2]), np.array([2.0, 3.0]), Graph()
    y = scaled_cube(g, x, scale)
    scale[:] = 0
    g.backward(y, [1, -1])
    assert (y.dtype, y.data.tolist(), x.grad.tolist()) == (np.float32, [2, 24], [6, -36])
    g = Graph(record=False)
    assert (scaled_cube(g, 2, 3).item(), len(g)) == (24, 0)


def test_a_users_op_that_forgets_broadcasting_is_caught():
    g = Graph()
    y = scaled_cube(g, Tensor([1, 2]), Tensor(2))
    with pytest.raises(ValueError, match="broadcast"):
        g.backward(y, [1, 1])


def test_record_wraps_without_copying_and_gives_zeros_for_outputs_not_reached():
    x, g, calls = Tensor(1), Graph(), []
    values = np.ones(2), np.ones(3)
    first, second = g.record("pair", values, (x,), lambda *dys: calls.append(dys))
    g.record("idle", (np.ones(1), np.ones(1)), (x,), lambda *dys: calls.append(dys))
    assert first.data is values[0]
    g.backward(second, [1, 2, 3])
    assert [[dy.tolist() for dy in dys] for dys in calls] == [[[0, 0], [1, 2, 3]]]


# Deferred outer products


def test_a_weight_used_in_many_ways_has_its_whole_gradient():
    rng = np.random.default_rng(0)
    w, (a, b, c, dy) = Tensor(rng.normal(size=(3, 3))), rng.normal(size=(4, 3))
    with Graph() as g:
        y = w @ a + b @ w + g.linear(c, w) + (2 * w) @ a + g.lookup(w, 1)
    g.backward(y, dy)
    assert_allclose(w.grad, np.outer(dy, 3 * a + c) + np.outer(b, dy) + np.outer([0, 1, 0], dy))


def test_a_gradient_is_complete_when_read_in_the_middle_of_backward():
    w, x, g, seen = Tensor([[1, 2]]), Tensor([3, 4]), Graph(), []
    spied = g.record("spy", x.data.copy(), (x,), lambda dy: seen.append(w.grad.tolist()))
    g.backward(g.add(g.matmul(w, [1, 0]), g.matmul(w, spied)))
    assert seen == [w.grad.tolist()] == [[[4, 4]]]


def test_a_closure_that_raises_leaves_nothing_pending():
    w, g = Tensor([[1, 2]]), Graph()
    broken = g.record("broken", np.ones(2, np.float32), (w,), lambda dy: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        g.backward(g.matmul(w, broken))
    w.zero_grad()
    g = Graph()
    g.backward(g.matmul(w, [5, 6]))
    assert w.grad.tolist() == [[5, 6]]


# Threads


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_threads_that_share_a_weight_lose_no_update(hasty_threads):
    w = Tensor(np.ones((40, 40)))

    def work(_):
        for _ in range(100):
            with Graph() as g:
                loss = g.sum(w @ np.ones(40)) + g.sum(w) + g.sum(g.lookup(w, np.arange(40)))
            assert len(g) == 7
            g.backward(loss)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (w.grad == 4 * 100 * 3).all()


def test_threads_that_train_their_own_weights_do_not_alarm_each_other(hasty_threads):
    def train(_):
        w = Tensor(0)
        sgd = optim.SGD([w], lr=1)
        for _ in range(300):
            g = Graph()
            g.backward(g.neg(w))
            sgd.step()
        return w.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == [300] * 4


@pytest.mark.parametrize("setting", [(700, 10, 10), (0, 3, 4), (500_000, 10, 10)])
def test_the_cycle_collector_waits_only_while_a_graph_records(setting):
    found = gc.get_threshold()
    gc.set_threshold(*setting)
    try:
        expected = gc.get_threshold()
        g, other = Graph(), Graph()
        assert gc.get_threshold()[0] == (setting[0] and max(setting[0], 100_000))
        g.backward(g.tanh(Tensor(1.0)))
        assert gc.get_threshold() == expected
        del other
        Graph()  # dropped without a backward pass
        assert gc.get_threshold() == expected
    finally:
        gc.set_threshold(*found)
