"""What the page is told. test_browser.py holds what it then shows."""

import base64
import html
import re
from types import SimpleNamespace

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tape.sparse import SparseTensor
from tests.ops.table import CASES, graph
from tests.viewing.reading import facts, numbers, outline, states, tensor
from tests.viewing.samples import chain, long_sum, lstm, recurrence, square_plus

SVG = "http://www.w3.org/2000/svg"  # the name of a namespace, which nothing fetches


def history(page, label, what="total"):
    """The first number of a tensor's gradient, or of the share, after each share has come."""
    mine = [share[2 if what == "total" else 1] for share in tensor(page, label)["shares"]]
    return [None if one is None else numbers(page, one)[0] for one in mine]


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
    assert page["output"] is None and "broken raised ZeroDivisionError" in page["notes"][0]
    assert x.grad == 0


def test_after_an_update_no_gradient_is_made_up():
    g, x, y = square_plus()
    g.backward(y)
    x.data -= 1
    by_hand = facts(g)
    assert history(by_hand, "x") == [None, 7] and "Partial sums" in by_hand["notes"][0]
    optim.SGD([x], lr=0.1).step()
    stepped = facts(g)
    assert history(stepped, "x") == [None, None] and history(stepped, "mul") == [1]
    assert "weights have changed" in stepped["notes"][0]


@pytest.mark.parametrize("how", ["optimizer", "in place", "new array"])
@pytest.mark.parametrize(
    "use",
    [
        lambda g, w: g.matmul(w, [1, 2]),  # here w's gradient does not depend on w
        lambda g, w: g.lookup(w, [1]),
        lambda g, w: g.mean(w, 0),
        lambda g, w: g.transpose(w),
        lambda g, w: g.record("mine", w.data**2, (w,), lambda dy: w.accumulate(2 * w.data * dy)),
    ],
)
def test_a_weight_that_has_moved_is_not_shown_beside_old_results(use, how):
    g, w, b = Graph(), Tensor([[1, 2], [3, 4]], name="w"), Tensor(5, name="b")
    g.backward(g.sum(g.add(use(g, w), b)))
    assert not facts(g)["notes"]
    if how == "optimizer":
        optim.SGD([w], lr=0.1).step()
    elif how == "in place":
        w.data -= 0.1 * w.grad
    else:
        w.data = w.data - 0.1 * w.grad
    page = facts(g)
    assert tensor(page, "w")["value"] is None and page["notes"][-1].endswith("left out: w.")
    assert numbers(page, tensor(page, "b")["value"]) == [5]


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=repr)
def test_no_op_seems_to_have_moved_or_shows_our_source(case):
    g = graph()
    case.run(g, *map(Tensor, case.arrays(np.float32)))
    page = facts(g)
    assert page["replayed"] or not len(g)
    for y in list(g)[-1].outputs[:1] if len(g) else ():
        g.backward(y, np.ones(y.shape))
        assert not any("moved" in note for note in facts(g)["notes"])
    assert not any(source for _, source in page["rules"])


def test_a_part_has_the_shares_of_the_entries_that_are_left_out():
    g, _, _ = square_plus()
    for options, sources in [({"limit": 1}, ["later", 0]), ({"start": -1}, [0, "earlier"])]:
        page = facts(g, **options)
        assert history(page, "x") == [1, 7] and history(page, "x", "added") == [1, 6]
        assert [share[0] for share in tensor(page, "x")["shares"]] == sources


def test_a_long_tape_is_cut_short_where_the_caller_says_or_else_at_3000_entries():
    g = chain(3001)[0]
    assert "Only entries 0 to 2999" in facts(g)["notes"][0]
    assert len(facts(g, limit=100)["ops"]) == 100


def test_a_long_sum_is_found_again_after_backward():
    g, _, loss = long_sum(12_000)
    g.backward(loss)
    page = facts(g, limit=1)
    assert page["replayed"] and history(page, "x")[-1] == 1200


def test_a_tiny_share_is_not_lost_beside_a_large_one():
    x = Tensor(1.0, name="x")
    with Graph() as g:
        x * 1e-20 + x
    assert history(facts(g), "x", "added") == [1, 1e-20]


def test_a_closure_that_assigns_shows_the_gradient_that_it_really_leaves():
    g, x = Graph(), Tensor(1.0, name="x")
    g.add(g.record("mine", 5 * x.data, (x,), lambda dy: setattr(x, "grad", 5 * dy)), x)
    assert history(facts(g), "x") == [1, 5]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("modules", [False, True])
def test_an_lstm_folds_into_time_steps_whose_shares_add_up(modules, lazy):
    g, leaves, loss = lstm(modules, lazy=lazy)
    page = facts(g)
    assert not page["notes"]
    assert states(page) == [[f"{x}0", f"{x}@1", f"{x}@2", f"{x}@3"] for x in "hc"]
    if modules and not lazy:
        (model, _) = page["tree"]["children"]
        assert outline(model) == ["step 1", "step 2", "step 3", "head"]
        assert "cell.gates.f" in outline(model["children"][1])
    else:
        assert outline(page["tree"]) == ["step 1", "step 2", "step 3", None, None]
    g.backward(loss)
    for name, x in leaves.items():
        shares = tensor(page, name)["shares"]
        added = np.sum([numbers(page, share[1]) for share in shares], 0)
        np.testing.assert_allclose(added, x.grad.ravel(), atol=1e-3 * np.abs(x.grad).max())
        np.testing.assert_allclose(numbers(page, shares[-1][2]), x.grad.ravel(), rtol=2e-3)


def test_a_step_starts_before_its_weight_and_the_first_may_lack_ops():
    W, U, xs = Tensor(np.eye(2)), Tensor(np.eye(2)), Tensor(np.ones((4, 2)))
    with Graph() as g:
        h, total = None, 0
        for t in range(4):
            a = W @ xs[t]
            h = g.tanh(a if h is None else a + U @ h)
            h.name = "h"
            total = total + g.sum(h)
    page = facts(g)
    steps = [[page["ops"][at]["name"] for at in x["children"]] for x in page["tree"]["children"]]
    assert [(step[0], step[-2:]) for step in steps] == [("index", ["sum", "add"])] * 4
    assert states(page) == [["h@1", "h@2", "h@3", "h@4"]]


def test_stacked_cells_share_their_steps_and_two_loops_stay_apart():
    g, cells = Graph(), [nn.GRUCell(2, 2, rng=seed) for seed in range(3)]
    h, carried = np.ones(2), [None] * 3
    for layers, length in [((0, 1), 3), ((2,), 2)]:
        for _ in range(length):
            for k in layers:
                h, carried[k] = cells[k](g, h, carried[k])
    page = facts(g)
    assert outline(page["tree"]) == ["step 1", "step 2", "step 3", "step 1", "step 2"]
    assert outline(page["tree"]["children"][0]) == ["GRUCell", "GRUCell#2"]
    assert tensor(page, "GRUCell#3.weight_hh")["kind"] == "parameter"


def test_layers_go_by_their_paths_through_containers_and_compiled_modules():
    class Flip(nn.Module):
        def forward(self, g, x):
            return -x

    class Model(nn.Module):
        def __init__(self):
            self.steps = {"a": [Flip(), tape.compile(nn.Linear(2, 2, rng=0))]}
            self.steps["a"][0].owner = self

        def forward(self, g, x):
            return self.steps["a"][1](g, self.steps["a"][0](g, x))

    Model()(g := Graph(), Tensor([1.0, 2.0]))
    page = facts(g)
    assert outline(page["tree"]["children"][0])[0] == "steps.a.0"
    assert tensor(page, "steps.a.1.weight")["kind"] == "parameter"


def test_a_constant_matrix_marks_steps_but_a_power_and_four_gates_do_not():
    g, h = Graph(), Tensor([1.0, 2.0], name="h0")
    for _ in range(5):
        h = g.matmul(np.eye(2) / 2, h)
    assert states(facts(g)) == [["h0", "h@1", "h@2", "h@3", "h@4", "h@5"]]
    x = Tensor(2.0)
    with Graph() as g:
        x * x * x * x
    assert outline(facts(g)["tree"]) == [None] * 3
    assert '"step 1"' not in lstm(True, steps=1)[0].to_html()


def test_a_heat_map_loses_no_entry_that_is_not_zero():
    g, table = Graph(), Tensor(np.zeros((1000, 200)), name="table")
    g.sum(g.mul(g.lookup(table, [500, 999]), [[-1e-9], [1]]))
    page = facts(g)
    _, _, columns, cells, (height, _) = page["pictures"][tensor(page, "table")["shares"][0][2]]
    rows = [set(cells[at : at + columns]) for at in range(0, len(cells), columns)]
    marked = {at: row for at, row in enumerate(rows) if row != {"m"}}
    assert marked == {500 // height: {"l"}, 999 // height: {"y"}}


def test_a_call_shows_what_its_closure_keeps_under_the_closures_own_names():
    g, power = Graph(), 3
    rows = g.lookup(Tensor(np.ones((5, 3))), [[4, 1], [0, 2]])
    y = g.index(rows, np.s_[:, 1:])
    g.record("cube", y.data**power, (y,), lambda dy: y.accumulate(power * y.data**2 * dy))
    kept = [op["kept"] for op in facts(g)["ops"]]
    assert kept == [["rows=[[4, 1], [0, 2]]"], ["key=(:, 1:)"], ["power=3"]]


def test_inputs_have_roles_only_where_the_signature_leaves_no_doubt():
    g, x, h = Graph(), Tensor(np.ones((3, 1, 2))), np.ones((1, 2))
    weight, bias = np.ones((8, 2)), np.ones(8)
    g.linear(x, weight, bias)
    g.lstm(x, weight, weight, bias, state=(h, h))  # six inputs, of which the last is no table
    assert [op["roles"] for op in facts(g)["ops"]] == [["x", "weight", "bias"], []]


def test_a_value_that_cannot_be_checked_after_backward_is_marked_as_the_present_one():
    g, w, b = Graph(), Tensor([1, 2], name="w"), Tensor([3, 4], name="b")
    loss = g.vdot(g.softmax(w), b)
    g.backward(loss)
    assert [tensor(facts(g), name)["mayBeNewer"] for name in "wb"] == [True, False]


@pytest.mark.parametrize(("size", "steps"), [(16, 30), (64, 20)])
def test_a_weights_shares_add_up_entry_by_entry(size, steps):
    g, leaves, loss = lstm(size=size, steps=steps)
    exact, U = tensor(facts(g), "U")["exact"], leaves["U"]
    stepped = [U.grad.flatten() for e in g.backward_steps(loss) if e.inputs[0] is U]
    shares = np.frombuffer(base64.b64decode(exact["shares"]), "<f4").reshape(steps, -1)
    assert (exact["entries"] is None) == (size == 16) and shares.shape[1] >= 1024
    expected = np.array(stepped)[:, exact["entries"] or slice(None)]
    np.testing.assert_allclose(shares.cumsum(0), expected, atol=1e-5 * np.abs(U.grad).max())


@pytest.mark.parametrize("lazy", [False, True])
def test_a_constant_keeps_its_place_in_a_call(lazy):
    g = Graph(lazy=lazy)
    g.div(g.sub(2, Tensor(5.0, name="x")), 3)
    page = facts(g)
    calls = [[page["tensors"][at]["label"] for at in op["inputs"]] for op in page["ops"]]
    assert calls == [["2", "x"], ["sub", "3"]] and not page["notes"]


def test_a_wide_entry_is_drawn_in_part_and_says_so():
    g = Graph()
    g.stack(g.split(Tensor([1.0] * 501), 501))
    page = facts(g)
    assert "first 500 inputs" in page["notes"][0] and len(page["ops"][1]["inputs"]) == 500


def test_a_fused_layer_has_its_inputs_gradient_at_each_time_step():
    g, layer, x = Graph(), nn.GRU(3, 4, rng=0), Tensor(np.ones((6, 2, 3), np.float32))
    loss = g.sum(g.index(layer(g, x)[0], -1))
    ((_, before),) = facts(g)["sequences"]
    g.backward(loss)
    optim.SGD(layer, lr=0.1).step()
    ((_, after),) = facts(g)["sequences"]
    sizes = np.linalg.norm(x.grad, axis=(1, 2))
    np.testing.assert_allclose(np.array([before, after], float), [sizes, sizes], rtol=1e-3)


def test_a_notebook_gets_the_page_in_a_frame():
    page = square_plus()[0].to_html()
    (inside,) = re.fullmatch(
        r'<iframe [^<]* srcdoc="([^"<]*)"></iframe>', page._repr_html_()
    ).groups()
    assert isinstance(page, str) and html.unescape(inside) == page and len(repr(page)) < 100


def test_the_output_and_its_gradient_can_be_chosen():
    g, x = Graph(), Tensor([1.0, 2.0], name="x")
    first, second = g.mul(x, 2), g.mul(x, 3)
    guessed = facts(g)
    assert history(guessed, "x") == [3] and len(guessed["notes"]) == 2
    chosen = facts(g, output=first, grad=[5, 5])
    assert history(chosen, "x") == [10] and not chosen["notes"]
    assert [op["ran"] for op in chosen["ops"]] == [True, False]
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
    assert "(1 − y²)" in ours[0] and ">>>" not in ours[0]
    assert theirs[0] == "Twice dy."
    assert "x.accumulate(5 * dy)" in bare[1]


def test_the_file_is_self_contained_and_small_whatever_the_arrays(tmp_path):
    g = Graph()
    g.sum(g.tanh(Tensor(np.ones((4, 500, 500)))))
    page = g.to_html(tmp_path / "tape.html")
    assert (tmp_path / "tape.html").read_text(encoding="utf-8") == page
    assert not re.search(r"https?:|\bsrc=|href=|@import|url\(", page.replace(SVG, ""))
    assert len(page) < 70_000
    long = lstm(steps=143, size=32)[0]
    assert len(facts(long)["ops"]) == len(long) > 2000 and len(long.to_html()) < 2_500_000
