"""`@loss` makes a whole loss of a formula, ours or a contributor's."""

import inspect
import pickle

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses
from tape.losses.batch import loss


def test_a_loss_keeps_its_name_and_text_and_shows_how_it_is_called():
    assert pickle.loads(pickle.dumps(losses.l2)) is losses.l2
    assert losses.l2.__doc__.startswith("(a − y)²")
    assert inspect.signature(losses.l2).parameters["reduction"].default == "batchmean"


def test_a_formula_records_on_its_own_graph_inside_another():
    with Graph() as other:
        assert losses.mse(Graph(), Tensor([1, 3]), [0, 0]).item() == 5
    assert len(other) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["plain", "lazy", "compiled"])
def test_a_formula_sees_a_setting_that_has_changed(way):
    @loss("sum")
    def scaled(g, a, y):
        return scale * (a - y)

    run = tape.compile(scaled, strict=True) if way == "compiled" else scaled
    for scale in (1, 1, 1, 2):
        g, a = Graph(lazy=way == "lazy"), Tensor([3, 5])
        g.backward(value := run(g, a, np.float32([1, np.nan]), mask=np.array([True, False])))
        assert (value.item(), a.grad.tolist()) == (2 * scale, [scale, 0])
