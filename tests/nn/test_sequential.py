import copy
import pickle

import numpy as np
import pytest

import tape
from tape import Graph, nn
from tests.nn.comparing import assert_agree, assert_same_on_every_graph, ours, random, theirs


def make():
    inner = nn.Sequential(nn.LayerNorm(4), Graph.tanh, nn.Linear(4, 2, rng=1))
    return nn.Sequential(nn.Linear(3, 4, rng=0), *[Graph.relu] * 9, inner).astype(np.float64)


def test_it_takes_pytorchs_weights():
    t = pytest.importorskip("torch").nn
    inner = t.Sequential(t.LayerNorm(4), t.Tanh(), t.Linear(4, 2))
    model, peer = make(), t.Sequential(t.Linear(3, 4), *[t.ReLU()] * 9, inner).double()
    assert list(model.named_parameters()) == list(peer.state_dict())
    model.load_state_dict(peer.state_dict())
    assert_agree(ours(model, model, random((5, 3))), theirs(peer, peer, random((5, 3))))


def test_it_is_the_same_on_every_graph_and_in_a_copy():
    model, x = make(), random((5, 3))
    assert_same_on_every_graph(model, model, x)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_agree(ours(twin, twin, x), ours(model, model, x))


def test_a_compiled_function_sees_a_new_step():
    model = nn.Sequential(Graph.relu)
    step = tape.compile(lambda g, x, k: model(g, x) * k, backward=False, strict=True)
    assert step(np.float32([-1, 2]), 2.0).data.tolist() == [0, 4]
    setattr(model, "0", Graph.neg)
    assert step(np.float32([-1, 2]), 2.0).data.tolist() == [2, -4]


def test_it_is_a_sequence_of_its_steps():
    model = make()
    assert len(model) == 11 and model[1] is Graph.relu and model[-1][0].normalized_shape == (4,)
    assert model[:2].parameters() == model[0].parameters()
    assert nn.Sequential()(Graph(), 3) == 3


def test_a_step_may_take_a_pair():
    model = nn.Sequential(nn.GRU(3, 4, batch_first=True), lambda g, r: r[1][-1], nn.Linear(4, 2))
    assert model(Graph(), np.ones((5, 7, 3))).shape == (5, 2)


@pytest.mark.parametrize("step", [nn.Linear, "relu", [Graph.relu]])
def test_what_is_no_step_is_refused(step):
    with pytest.raises(TypeError, match="Sequential: step 1 must be a layer or a function"):
        nn.Sequential(Graph.relu, step)
