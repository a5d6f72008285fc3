import numpy as np
import pytest

import tape
from tape import Tensor, profiling
from tape.kernels import matmul


@pytest.fixture
def spend(monkeypatch):
    """A clock that moves only when a test spends time."""
    spent = []
    monkeypatch.setattr(profiling, "perf_counter", lambda: sum(spent))
    return spent.append


def test_calls_and_bytes_are_counted_by_op():
    x = Tensor(np.ones((3, 4)))
    costs = tape.profile(lambda g: (g.sum(g.tanh(x * x) * g.add(1, 2)), "spare"))
    counts = {name: (cost.calls, cost.bytes) for name, cost in costs.items()}
    assert counts == {"mul": (2, 192), "tanh": (1, 96), "add": (1, 4), "sum": (1, 8)}
    assert costs["mul"].forward > 0 and costs["mul"].backward > 0 == costs["add"].backward


def test_a_users_op_is_timed_and_the_code_around_it_is_not(spend):
    def slow(g, x):
        (x,) = g.operands(x)
        spend(2)
        return g.record("<slow>", x.data + 1, (x,), lambda dy: spend(3))

    def step(g, x):
        y = g.neg(x)
        spend(100)
        y = slow(g, y)
        spend(100)
        return g.neg(y)

    costs = tape.profile(step, Tensor(1.0))
    assert list(costs.items()) == [
        ("<slow>", profiling.Cost(1, 2, 3, 4)),
        ("neg", profiling.Cost(2, 0, 0, 8)),
    ]
    assert str(costs).splitlines()[2].split() == [
        "<slow>",
        "1",
        "2000.000",
        "3000.000",
        "100%",
        "4",
    ]
    assert "&lt;slow&gt;" in costs._repr_html_()


def test_a_composed_op_is_not_charged_for_its_parts(spend, monkeypatch):
    def slow_total(x, axes):
        spend(5)
        return x.sum(axes, keepdims=True)

    monkeypatch.setattr("tape.tracing.divided_total", slow_total)
    costs = tape.profile(lambda g: g.attention(Tensor([[1.0]]), [1.0]))
    assert (costs["attention"].calls, costs["attention"].forward, costs["sum"].forward) == (1, 0, 5)


def test_a_pending_gradient_is_charged_to_its_op(spend, monkeypatch):
    monkeypatch.setattr(matmul, "add_product", lambda *_: spend(7))
    W = Tensor([[1.0]])
    costs = tape.profile(lambda g: g.sum(W @ (W @ [1.0])))
    assert (costs["matmul"].backward, costs["sum"].backward) == (7, 0)


def test_pending_gradients_are_shared_out_by_the_weights_sizes(spend, monkeypatch):
    monkeypatch.setattr(matmul, "add_product", lambda *_: spend(6))
    W, V = Tensor([[1.0]]), Tensor([[1.0], [2.0]])
    costs = tape.profile(lambda g: g.sum(g.linear(W @ [1.0], V)))
    assert [costs[op].backward for op in ("sum", "matmul", "linear")] == [0, 4, 8]


def test_gradients_are_left_as_they_were():
    w, idle = Tensor([[2.0]]), Tensor(1.0)
    w.grad = [[5]]
    tape.profile(lambda g: g.sum(w @ [1.0] * idle))
    tape.optim.SGD([w, idle], lr=1, weight_decay=0.5).step()
    assert (w.item(), idle.item()) == (2 - 5 - 1, 1)


@pytest.mark.parametrize(("warmup", "runs"), [(True, 2), (False, 1)])
def test_inference_is_timed_without_recording(warmup, runs):
    graphs = []

    def infer(g):
        graphs.append(g)
        g.tanh(Tensor([1.0, 2.0]))

    assert tape.profile(infer, backward=False, warmup=warmup)["tanh"].calls == 1
    assert [g.recording for g in graphs] == [False] * runs


def test_a_function_that_keeps_its_loss_to_itself_is_refused():
    x = Tensor(1.0)
    with pytest.raises(TypeError, match="must return its loss"):
        tape.profile(lambda g: g.neg(x).item())
    with pytest.raises(RuntimeError, match="leave backward to the profiler"):
        tape.profile(lambda g: g.backward(g.neg(x)))
    assert x.grad == 0
