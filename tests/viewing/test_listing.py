from xml.etree import ElementTree

import numpy as np
import pytest

from tape import Graph, Tensor, optim
from tests.viewing.samples import HOSTILE, chain, named, square_plus


def rows(g):
    return [line.split() for line in str(g).splitlines()[2:]]


def test_the_table_gives_norms_of_values_and_then_of_gradients():
    g, _, y = square_plus()
    assert [row[-2:] for row in rows(g)] == [["3", "-"], ["9", "-"], ["12", "-"]]
    g.backward(y)
    assert rows(g) == [
        ["x", "leaf", "()", "3", "7"],
        ["0", "v0", "mul", "x,", "x", "()", "9", "1"],
        ["1", "v1", "add", "v0,", "x", "()", "12", "1"],
    ]


@pytest.mark.parametrize(("scale", "shown"), [(1e200, "5e+200"), (1e-200, "5e-200"), (0, "0")])
def test_norms_neither_overflow_nor_vanish(scale, shown):
    g = Graph()
    g.neg(Tensor(np.array([3.0, 4.0]) * scale))
    assert rows(g)[0][-2] == shown


def test_empty_graphs_and_empty_or_broken_values_print():
    assert str(Graph()) == "Graph: 0 entries, before backward"
    assert "not recording" in str(Graph(record=False))
    g = Graph()
    g.concat([Tensor([]), Tensor([np.nan]), Tensor([np.inf])])
    assert [row[-2] for row in rows(g)] == ["0", "nan", "inf", "nan"]


def test_a_long_tape_shows_its_ends_and_counts_the_rest():
    text = str(chain(5000)[0])
    assert len(text.splitlines()) < 50
    assert "5,000 entries" in text and "4,961 rows left out" in text and "v4999" in text


def test_an_entry_with_many_inputs_stays_on_a_short_line():
    g = Graph()
    g.stack([Tensor(1.0)] * 1000)
    assert "p0, p0, ... (1,000 in all)" in str(g)


def test_tensors_of_one_name_are_told_apart():
    g = Graph()
    g.add(Tensor(1.0, name="w"), Tensor(2.0, name="w"))
    assert "w, w#2" in str(g)


def test_printing_does_not_make_an_idle_weight_move():
    g, x, _ = square_plus()
    str(g), g._repr_html_(), g.to_dot(), g.to_mermaid(), g.to_html()
    optim.SGD([x], lr=0.1, weight_decay=1).step()
    assert x.item() == 3


def test_control_characters_in_a_name_are_spelled_out():
    text = str(named("a\nb\x1b[2J\u202e\ud800"))
    assert len(text.splitlines()) == 6
    assert r"a\nb\x1b[2J\u202e\ud800" in text


@pytest.mark.parametrize("name", HOSTILE)
def test_a_notebook_shows_names_as_text(name):
    table = ElementTree.fromstring(named(name)._repr_html_())
    assert {node.tag for node in table.iter()} == {"table", "caption", "tr", "th", "td"}
    assert [cell.text for cell in table.iter("td")].count(name) >= 2
