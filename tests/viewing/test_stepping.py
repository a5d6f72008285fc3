import threading

import numpy as np
import pytest

from tape import Graph, Tensor, optim
from tests.viewing.samples import long_sum, recurrence, square_plus


def test_each_step_shows_the_partial_sum():
    g, x, y = square_plus()
    assert [(entry.name, float(x.grad)) for entry in g.backward_steps(y)] == [
        ("add", 1),
        ("mul", 7),
    ]


def test_steps_end_where_backward_does():
    g, expected, loss = recurrence()
    g.backward(loss)
    g, W, _ = recurrence()
    seen = {W.grad.tobytes() for _ in g.backward_steps()}
    assert len(seen) == 13  # zeros, and then one share for each product
    np.testing.assert_allclose(W.grad, expected.grad, atol=1e-5)


def test_entries_that_lead_nowhere_are_passed_over():
    g, x = Graph(), Tensor([1.0, 2.0])
    y = g.neg(x)
    g.exp(x)
    assert [entry.name for entry in g.backward_steps(y, grad=[1, 2])] == ["neg"]
    assert x.grad.tolist() == [-1, -2]


def test_stepping_is_the_graphs_one_backward_pass():
    g, x, y = square_plus()
    steps, rival = g.backward_steps(y), g.backward_steps(y)
    next(steps)
    for again in (g.backward, g.backward_steps, lambda: next(rival)):
        with pytest.raises(RuntimeError, match="already run backward"):
            again()
    list(steps)
    assert x.grad == 7


def test_steps_never_taken_leave_the_graph_unused():
    g, x, y = square_plus()
    g.backward_steps(y)
    g.backward(y)
    assert x.grad == 7


def test_an_optimizer_step_between_steps_is_refused():
    g, x, y = square_plus()
    steps = g.backward_steps(y)
    next(steps)
    optim.SGD([x], lr=1).step()
    with pytest.raises(RuntimeError, match="optimizer step"):
        next(steps)
    assert x.grad == 0


def test_another_thread_can_train_between_steps():
    def train():
        other, w, loss = square_plus()
        other.backward(loss)
        optim.SGD([w], lr=1).step()
        trained.append(w.item())

    g, x, y = square_plus()
    trained = []
    for _ in g.backward_steps(y):
        thread = threading.Thread(target=train, daemon=True)
        thread.start()
        thread.join(30)
    assert trained == [-4, -4] and x.grad == 7


def test_a_long_sum_is_as_exact_as_in_backward():
    g, x, loss = long_sum(3000)
    list(g.backward_steps(loss))
    assert x.grad[0] == pytest.approx(300, rel=2e-6)


def test_a_gradient_that_is_cleared_after_its_step_has_already_been_passed_on():
    g, W = Graph(), Tensor([[1.0]])
    for entry in g.backward_steps(g.sum(g.matmul(W, [3.0]))):
        if entry.name == "matmul":
            entry.outputs[0].zero_grad()
    assert W.grad.tolist() == [[3]]
