import sys

import numpy as np
import pytest

from tape import Graph, Tensor
from tape.viewing import gradient_norms, plot_gradient_norms


def halving(steps=5):
    g, states = Graph(), [Tensor([1.0, 1.0])]
    for _ in range(steps - 1):
        states.append(g.mul(states[-1], 0.5))
    g.backward(states[-1], [3, 4])
    return states


def test_the_norms_of_a_halving_recurrence_halve():
    assert gradient_norms(iter(halving(3))).tolist() == [1.25, 2.5, 5]


def test_a_curve_is_drawn_for_each_label_which_stays_text(tmp_path):
    pytest.importorskip("matplotlib")
    labels = ["_hidden", r"$\broken{$"]
    ax = plot_gradient_norms(dict.fromkeys(labels, halving(3)), tmp_path / "plot.png")
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1.25, 2.5, 5]] * 2
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    assert ax.get_yscale() == "log"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_draws_on_given_axes_and_leaves_a_gap_at_zero():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert plot_gradient_norms([Tensor(1.0), *halving(2)], ax=ax) is ax
    np.testing.assert_equal(ax.lines[0].get_ydata(), [np.nan, 2.5, 5])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="after backward"):
        gradient_norms(Tensor([[1.0]]))
    with pytest.raises(TypeError, match=r"\(h, c\), pick one"):
        gradient_norms([tuple(halving(2))])
    with pytest.raises(ValueError, match="nothing to plot"):
        plot_gradient_norms({})


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_gradient_norms(halving())
