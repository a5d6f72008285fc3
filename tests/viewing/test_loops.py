"""The page's time steps, states and curves, against what the Python that made the tape knows."""

from itertools import pairwise

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.viewing.reading import facts, outline, shown, states
from tests.viewing.recurrences import written
from tests.viewing.samples import vanishing

RNG = np.random.default_rng(0)
W, V, U = (Tensor(RNG.normal(size=(4, n)) / 2, name=x) for x, n in [("W", 4), ("V", 4), ("U", 3)])
XS = RNG.normal(size=(5, 3))
FIVE_STEPS = [f"step {t}" for t in range(1, 6)]


def sizes(page, curve):
    """The norm of each gradient on a curve, from the first step on."""
    made = {y for op in page["ops"] for y in op["outputs"]}
    shares = [page["tensors"][at]["shares"] for at in curve["tensors"] if at in made]
    return [float(page["pictures"][one[-1][2]][0]) if one else 0 for one in shares]


def norms(tensors):
    return pytest.approx([np.linalg.norm(x.grad) for x in tensors], rel=1e-3)


def entries(group):
    return [at for x in group["children"] for at in (entries(x) if isinstance(x, dict) else [x])]


def steps(group):
    """Where each time step starts and stops."""
    if group["title"].startswith("step"):
        return [(entries(group)[0], entries(group)[-1] + 1)]
    return [step for x in group["children"] if isinstance(x, dict) for step in steps(x)]


def does_not_know(page):
    return any("does not know" in doubt for doubt in page["doubts"])


def test_a_vanishing_gradient_is_that_of_the_state_and_other_tensors_are_offered():
    g, _, hs, loss = vanishing()
    page = facts(g)
    g.backward(loss)
    (curve,) = shown(page)
    assert sizes(page, curve) == norms(hs) and len(steps(page["tree"])) == 30
    assert "result of tanh" in curve["about"] and "what its loop ends on" in page["doubts"][0]
    (other,) = [curve for curve in page["curves"] if curve["name"] == "add"]
    assert sizes(page, other) == norms(e.outputs[0] for e in g if e.name == "add")
    assert not facts(vanishing(name="h")[0])["doubts"]


@pytest.mark.parametrize("seed", range(100))
def test_a_random_recurrence_is_folded_rightly_or_the_page_says_that_it_does_not_know(seed):
    made = written(seed, lazy=seed % 10 == 0)
    page = facts(made.g)
    made.g.backward(made.loss)
    curves, folded = [sizes(page, curve) for curve in shown(page)], steps(page["tree"])
    if does_not_know(page):
        assert not made.is_regular and set(folded) <= set(made.steps), made.how
    else:
        assert len(curves) == len(made.states), made.how
        assert all(norms(state) in curves for state in made.states), made.how
        assert folded == made.steps, made.how


@pytest.mark.parametrize("seed", range(100, 130))
def test_a_state_with_a_name_is_followed_however_the_loop_is_written(seed):
    made = written(seed)
    for count, state in enumerate(made.states):
        for x in state:
            x.name = "abcdefghij"[count]
    page = facts(made.g)
    made.g.backward(made.loss)
    curves = {curve["name"]: sizes(page, curve) for curve in shown(page)}
    for state in made.states:
        assert curves[state[0].name][-len(state) :] == norms(state), made.how
    assert set(steps(page["tree"])) <= set(made.steps)


@pytest.mark.parametrize(
    "step",
    [
        lambda g, h, x: g.tanh(W @ h + U @ x),
        lambda g, h, x: g.tanh(W @ g.dropout(h, 0.2) + U @ x),
        lambda g, h, x: g.dropout(g.tanh(W @ h + U @ x), 0.2),
        lambda g, h, x: 0.9 * h + 0.1 * g.tanh(W @ h + U @ x),
        lambda g, h, x: g.tanh(W @ g.concat([h[:2], (U @ x)[:2]])),
    ],
    ids=["plain", "dropout before", "dropout after", "leak", "concat"],
)
def test_a_first_step_outside_the_loop_is_step_1(step):
    with Graph(rng=np.random.default_rng(0)) as g:
        hs, ends = [g.tanh(U @ XS[0])], [0, len(g)]
        for x in XS[1:]:
            hs.append(step(g, hs[-1], x))
            ends.append(len(g))
        loss = g.sum(V @ hs[-1])
    page = facts(g)
    g.backward(loss)
    assert steps(page["tree"]) == list(pairwise(ends))
    assert [sizes(page, curve) for curve in shown(page)] == [norms(hs)]
    assert states(page)[0][0].endswith(("tanh@1", "tanh1@1"))


@pytest.mark.parametrize("name", [None, "h"])
def test_a_loop_that_starts_and_ends_on_one_op_is_folded_only_if_its_state_has_a_name(name):
    with Graph(rng=np.random.default_rng(0)) as g:
        hs = [Tensor(np.ones(4))]
        for x in XS:
            hs.append(g.tanh(W @ g.dropout(hs[-1], 0.2) + U @ x))
            hs[-1].name = name
        loss = g.sum(V @ g.dropout(hs[-1], 0.2))
    page = facts(g)
    g.backward(loss)
    assert steps(page["tree"]) == ([(at, at + 5) for at in range(0, 25, 5)] if name else [])
    assert does_not_know(page) == (name is None)
    assert norms(hs[1:]) in [sizes(page, curve) for curve in shown(page)]


def test_steps_that_differ_are_not_folded_and_the_reader_can_still_choose_the_state():
    with Graph() as g:
        hs, loss = [np.zeros(4)], 0
        for t in range(12):
            hs.append(g.tanh(W @ hs[-1] + U @ XS[t % 5]))
            loss = loss + g.sum(V @ hs[-1]) if t % 2 else loss
    page = facts(g)
    g.backward(loss)
    assert not steps(page["tree"]) and not shown(page) and "uses of W differ" in page["doubts"][0]
    assert [sizes(page, x) for x in page["curves"] if x["name"] == "tanh"] == [norms(hs[1:])]


def test_neither_a_tree_nor_a_stack_of_layers_has_time_steps():
    def tree(depth):
        return g.tanh(W @ tree(depth - 1) + V @ tree(depth - 1)) if depth else Tensor(np.ones(4))

    with Graph() as g:
        tree(4)
    assert not steps(facts(g)["tree"])
    with Graph() as g:
        h = np.ones(4)
        for _ in range(9):
            h = g.relu(Tensor(np.eye(4)) @ h)
    assert not steps(facts(g)["tree"]) and not facts(g)["doubts"]


def test_examples_on_one_tape_are_repeats_and_their_total_is_no_state():
    with Graph() as g:
        sum(g.sum(g.tanh(U @ x)) for x in np.ones((9, 3)))
    page = facts(g)
    assert outline(page["tree"]) == [f"repeat {n}" for n in range(1, 10)] and not shown(page)


class TwoLayers(nn.Module):
    def __init__(self):
        self.cells = [nn.LSTMCell(3, 4, rng=0), nn.SLSTMCell(4, 4, rng=1)]
        self.astype(np.float64)  # the gradient of the stabiliser m is 0 but for rounding

    def forward(self, g, xs):
        carried, seen = [None, None], []
        for h in xs:
            for k, cell in enumerate(self.cells):
                h, carried[k] = cell(g, h, carried[k])
            seen.append(carried[0] + carried[1])
        return g.sum(h), seen


def test_a_cells_states_have_their_names_and_their_layer():
    loss, seen = TwoLayers()(g := Graph(), XS)
    page = facts(g)
    g.backward(loss)
    names = ["cells.0.h", "cells.0.c", *(f"cells.1.{x}" for x in "hcnm")]
    expected = dict(zip(names, map(norms, zip(*seen, strict=True)), strict=True))
    assert {curve["name"]: sizes(page, curve) for curve in shown(page)} == expected
    assert states(page)[1][-1] == "cells.0.c@5" and not page["doubts"]


def test_two_states_keep_the_numbers_of_their_layers():
    with Graph() as g:
        low, high = Tensor(np.ones(4), name="h1_0"), Tensor(np.ones(4), name="h2_0")
        for x in XS:
            low = g.tanh(W @ low + U @ x)
            high = g.tanh(V @ high + low)
    assert [state[-1] for state in states(facts(g))] == ["h1@5", "h2@5"]


def test_a_compiled_cell_has_a_first_step_although_it_is_given_no_state():
    g, cell, state = Graph(), tape.compile(nn.GRUCell(3, 4, rng=0)), None
    for x in XS.astype(np.float32):
        _, state = cell(g, x, state)
    assert outline(facts(g)["tree"]) == FIVE_STEPS


@pytest.mark.parametrize("seed", range(40))
def test_any_wiring_gives_a_page_with_each_op_once_and_no_label_twice(seed):
    rng, layer = np.random.default_rng(seed), nn.Linear(4, 4, rng=0, dtype=np.float64)
    kinds = [
        lambda a, b: W @ a, lambda a, b: V @ a, lambda a, b: a + b, lambda a, b: g.tanh(a),
        lambda a, b: 0.5 * a, lambda a, b: layer(g, a), lambda a, b: g.concat(g.split(a, 2)),
    ]  # fmt: skip
    body = rng.integers(len(kinds), size=(rng.integers(1, 5), 3))
    with Graph() as g:
        made = [Tensor(np.ones(4))] * len(kinds)
        for line in [*body] * 9:
            kind, a, b = rng.integers(len(kinds), size=3) if rng.random() < seed % 3 / 20 else line
            made.append(kinds[kind](made[-1 - a % 3], made[-1 - b]))
            made[-1].name = "h" if seed % 2 and kind == 3 else None
    page = facts(g)
    labels = [x["label"] for x in page["tensors"] if x["kind"] != "number"]
    assert entries(page["tree"]) == [*range(len(g))] and len(set(labels)) == len(labels)
