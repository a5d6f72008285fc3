"""What the page is told. test_browser.py holds what it then shows."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tape import Graph, Tensor, optim
from tape.sparse import SparseTensor
from tests.viewing.samples import chain, recurrence, square_plus


def facts(g, **options):
    return json.loads(re.search(r'application/json">(.*?)</script>', g.to_html(**options))[1])


def history(page, label, what="total"):
    """The first number of a tensor's gradient, after each step that changes it."""
    changes = [change for step in page["backward"] for change in step["changes"]]
    mine = [one[what] for one in changes if page["tensors"][one["tensor"]]["label"] == label]
    return [one and float(one["cells"][0][0]) for one in mine]


def test_the_page_is_the_same_before_during_and_after_backward():
    g, x, y = square_plus()
    before = facts(g)
    assert history(before, "x") == [1, 7] and history(before, "x", "added") == [1, 6]
    assert x.grad == 0 and not before["notes"]
    for _ in g.backward_steps(y):
        assert facts(g) == before
    assert x.grad == 7


def test_pending_gradients_are_shown_as_stepping_finds_them():
    g, W, loss = recurrence()
    shown = history(facts(g), "W")
    stepped = [W.grad[0, 0] for entry in g.backward_steps(loss) if entry.name == "matmul"]
    np.testing.assert_allclose(shown, stepped, rtol=1e-3)


def test_gradients_from_another_pass_are_kept_in_their_own_array():
    g, x, y = square_plus()
    x.grad = 100
    array = x.grad
    page = facts(g)
    assert history(page, "x") == [1, 7] and "start from zero" in page["notes"][0]
    g.backward(y)
    assert x.grad is array and array == 107


def test_a_sparse_gradient_survives_being_drawn():
    table = SparseTensor(np.ones((4, 2)))
    for row in (1, 2):
        g = Graph()
        loss = g.sum(g.lookup(table, [row]))
        g.to_html()
        g.backward(loss)
    assert table.grad[:, 0].tolist() == [0, 1, 1, 0]


def in_place(x):
    saved = np.array(3.0)

    def backward(dy):
        saved[...] -= 1
        x.accumulate(saved * dy)

    return backward


def rebinding(x):
    slope = 3

    def backward(dy):
        nonlocal slope
        slope -= 1
        x.accumulate(slope * dy)

    return backward


def popping(x):
    stack = [2]
    return lambda dy: x.accumulate(stack.pop() * dy)


def on_an_object(x):
    layer = SimpleNamespace(cache={"slope": 2})
    return lambda dy: x.accumulate(layer.cache.pop("slope") * dy)


def drawing(x):
    rng, first = np.random.default_rng(0), np.random.default_rng(0).random()
    return lambda dy: x.accumulate(2 * (rng.random() == first) * dy)


@pytest.mark.parametrize("closure", [in_place, rebinding, popping, on_an_object, drawing])
def test_a_closure_that_can_run_only_once_is_neither_spoiled_nor_misreported(closure):
    g, x = Graph(), Tensor(1.0, name="x")
    y = g.record("double", 2 * x.data, (x,), closure(x))
    assert history(facts(g), "x") == [2]
    g.backward(y)
    assert x.grad == 2
    assert history(facts(g), "x") == [2]


def test_a_tensor_missing_from_an_ops_inputs_is_not_changed():
    g, x, hidden = Graph(), Tensor(1.0), Tensor(1.0)
    g.record("leaky", x.data + 1, (x,), lambda dy: hidden.accumulate(dy))
    g.to_html()
    assert hidden.grad == 0


def test_a_closure_that_raises_leaves_the_forward_pass_and_the_gradients():
    g, x = Graph(), Tensor(1.0)
    g.add(g.record("broken", x.data + 1, (x,), lambda dy: 1 / 0), x)
    page = facts(g)
    assert not page["backward"] and "broken raised ZeroDivisionError" in page["notes"][0]
    assert x.grad == 0


def test_after_an_update_no_gradient_is_made_up():
    g, x, y = square_plus()
    g.backward(y)
    x.data -= 1
    by_hand = facts(g)
    assert history(by_hand, "x") == [None, 7] and "Partial sums" in by_hand["notes"][0]
    optim.SGD([x], lr=0.1).step()
    stepped = facts(g)
    assert history(stepped, "x") == [None, None] and history(stepped, "v0") == [1]
    assert "weights have changed" in stepped["notes"][0]


def test_a_part_starts_from_the_gradients_of_the_later_entries():
    g, _, _ = square_plus()
    assert history(facts(g, limit=1), "x") == [1, 7]
    assert history(facts(g, start=1), "x") == [1]


def test_the_output_and_its_gradient_can_be_chosen():
    g, x = Graph(), Tensor([1.0, 2.0], name="x")
    first, second = g.mul(x, 2), g.mul(x, 3)
    guessed = facts(g)
    assert history(guessed, "x") == [3] and len(guessed["notes"]) == 2
    chosen = facts(g, output=first, grad=[5, 5])
    assert history(chosen, "x") == [10] and not chosen["notes"]
    assert [step["ran"] for step in chosen["backward"]] == [True, False, True]
    with pytest.raises(ValueError, match="this graph recorded"):
        g.to_html(output=x)
    g.backward(first, [5, 5])
    assert facts(g) == chosen
    with pytest.raises(ValueError, match="has run backward"):
        g.to_html(output=second)


@pytest.mark.filterwarnings("error")
def test_a_graph_that_debugging_stopped_can_be_drawn():
    g, x = Graph(debug=True), Tensor(0.0, name="x")
    y = g.sqrt(x)
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError):
        g.backward(y)
    assert history(facts(g), "x") == [np.inf]


def test_a_rule_is_our_docstring_or_else_the_users_own():
    def documented(dy):
        """Twice dy."""

    g, x = Graph(debug=True), Tensor(1.0)
    g.tanh(x)
    g.record("tanh", x.data + 0, (x,), documented)
    g.record("mine", x.data + 0, (x,), lambda dy: x.accumulate(5 * dy))
    ours, theirs, bare = facts(g)["rules"]
    assert "(1 − y²)" in ours["words"] and ">>>" not in ours["words"]
    assert theirs["words"] == "Twice dy."
    assert "x.accumulate(5 * dy)" in bare["source"]


def test_the_file_is_self_contained_and_small_whatever_the_arrays(tmp_path):
    g = Graph()
    g.sum(g.tanh(Tensor(np.ones((4, 500, 500)))))
    page = g.to_html(tmp_path / "tape.html")
    assert (tmp_path / "tape.html").read_text(encoding="utf-8") == page
    assert not re.search(r"https?:|\bsrc=|href=|@import|url\(", page)
    assert len(page) < 40_000
    assert len(chain(5000)[0].to_html()) < 150_000
