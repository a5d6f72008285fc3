import copy
from collections import deque
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from tape import Graph, Tensor, nn, optim


class Model(nn.Module):
    def __init__(self, rng=0, sparse=False):
        rng = np.random.default_rng(rng)
        self.embed = nn.Embedding(4, 2, sparse=sparse, rng=rng)
        self.parts = [{"out": nn.Linear(2, 4, rng=rng)}, (Tensor([1.0], requires_grad=False),)]
        self.parts[0]["out"].weight = self.embed.weight
        self.words = ["not", "weights", 3]

    def forward(self, g, ids):
        self.last = self.parts[0]["out"](g, self.embed(g, ids))
        return g.sum(g.tanh(self.last))


def with_gradients(model):
    g = Graph()
    g.backward(model(g, [1, 3]))
    return model


def test_parameters_are_found_once_and_a_result_is_never_one():
    model = with_gradients(Model())
    assert list(model.named_parameters()) == ["embed.weight", "parts.0.out.bias", "parts.1.0"]
    assert list(map(id, model.parameters())) == list(map(id, model.named_parameters().values()))


def test_a_link_back_to_the_owner_is_no_endless_walk():
    model = Model()
    model.embed.owner = model
    model.parts.append(model.parts)
    assert len(model.parameters()) == 3 and "embed=Embedding" in repr(model)


def test_parameters_that_could_not_be_saved_by_name_are_refused():
    model = Model()
    model.more = {1: Tensor(1), "1": Tensor(2)}
    with pytest.raises(ValueError, match=r"two parameters have the name 'more\.1'"):
        model.parameters()
    model.more = {nn.Linear(1, 1)}
    with pytest.raises(TypeError, match=r"more\.0\.weight lies in a set"):
        model.parameters()


def test_the_state_has_copies_of_frozen_and_tied_tensors_under_each_name():
    model = Model()
    state = model.state_dict()
    assert list(state) == ["embed.weight", "parts.0.out.weight", "parts.0.out.bias", "parts.1.0"]
    state["embed.weight"][:] = 0
    assert model.embed.weight.data.all() and state["parts.0.out.weight"].all()


@pytest.mark.parametrize("dropped", [None, "embed.weight", "parts.0.out.weight"])
def test_loading_is_in_place_and_a_tie_needs_one_name(dropped):
    model, source = Model(), Model(rng=1)
    weight, array = model.embed.weight, model.embed.weight.data
    state = {k: v.astype(float) for k, v in source.state_dict().items() if k != dropped}
    model.load_state_dict(state)
    assert model.parts[0]["out"].weight is weight and weight.data is array
    np.testing.assert_equal(model.state_dict(), source.state_dict())


def test_loading_may_swap_a_modules_own_tensors():
    layer = nn.LayerNorm(2)
    layer.load_state_dict({"weight": layer.bias, "bias": layer.weight.data})
    assert (layer.weight.data.tolist(), layer.bias.data.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts.1.0": None}, "lacks 'parts.1.0'"),
        ({"extra": [1]}, "has no 'extra'"),
        ({"parts.1.0": 1.0}, r"parts.1.0 has shape \(\), but the module needs \(1,\)"),
        ({"parts.1.0": ["a"]}, "parts.1.0: .*not text"),
        ({"parts.1.0": [1e300]}, "too large for float32"),
        ({"parts.0.out.weight": np.zeros((4, 2))}, "one tied tensor"),
    ],
)
def test_a_load_that_fails_changes_nothing(change, message):
    model = Model()
    state = {k: v for k, v in (Model(rng=1).state_dict() | change).items() if v is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), Model().state_dict())


def test_a_lenient_load_takes_what_matches_but_not_nothing():
    layer = nn.LayerNorm(1)
    layer.load_state_dict({"bias": [5], "other": [6]}, strict=False)
    assert (layer.weight.item(), layer.bias.item()) == (1, 5)
    with pytest.raises(ValueError, match=r"has no 'model\.bias'"):
        layer.load_state_dict({"model.bias": [5]}, strict=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.astype(np.float64),
        lambda model: nn.init.normal(model.embed.weight),
    ],
)
def test_changing_weights_between_forward_and_backward_is_an_error(change):
    model, g = Model(), Graph()
    loss = model(g, [1])
    change(model)
    with pytest.raises(RuntimeError, match="changed"):
        g.backward(loss)


@pytest.mark.parametrize("sparse", [False, True])
def test_astype_keeps_ties_gradients_and_the_optimizer(sparse):
    model, twin = with_gradients(Model(sparse=sparse)), with_gradients(Model(sparse=sparse))
    weight, optimizers = model.embed.weight, [optim.Adam(m, lr=0.1) for m in (model, twin)]
    assert model.astype(np.float64) is model and model.parts[0]["out"].weight is weight
    for _ in range(2):
        for one, adam in zip((model, twin), optimizers, strict=True):
            adam.step()
            with_gradients(one)
    assert {a.dtype.name for p in model.parameters() for a in (p.data, p.grad)} == {"float64"}
    np.testing.assert_allclose(weight.data, twin.embed.weight.data, atol=1e-5)


def test_zero_grad_clears_every_gradient():
    model = with_gradients(Model())
    assert model.embed.weight.grad.any()
    model.zero_grad()
    assert not any(p.grad.any() for p in model.parameters())


def test_a_deep_copy_has_its_own_weights_and_the_same_ties():
    model = Model()
    other = with_gradients(copy.deepcopy(model))
    assert other.embed.weight is other.parts[0]["out"].weight and not model.embed.weight.grad.any()


def test_a_call_without_a_graph_or_a_forward_says_so():
    with pytest.raises(TypeError, match=r"call it as `layer\(g, x\)`"):
        nn.Linear(2, 2)(np.ones(2))
    with pytest.raises(AttributeError, match="forward"):
        nn.Module()(Graph())


def test_only_a_forward_with_no_room_for_the_graph_is_told_so():
    class Mine(nn.Module):
        def forward(self, graph, x, scale=1):
            raise TypeError("forward() takes 1 positional argument")

    class Forgetful(nn.Module):
        def forward(self, x, scale=1):
            return x

    with pytest.raises(TypeError, match=r"positional argument$"):
        Mine()(Graph(), 1, 2)
    with pytest.raises(TypeError, match=r"def forward\(self, g, x\)"):
        Forgetful()(Graph(), 1, scale=2)


@pytest.mark.parametrize(
    "use", [nn.Module.state_dict, nn.Module.parameters, lambda m: optim.clip_grad_norm(m, 1)]
)
def test_a_parameter_replaced_by_a_result_is_loud_until_it_is_put_back(use):
    lstm, g = nn.LSTM(2, 3, rng=0), Graph(rng=np.random.default_rng(0))
    weight = lstm.weight_hh_l0
    lstm.weight_hh_l0 = g.dropout(weight, 0.5)
    with pytest.raises(RuntimeError, match=r"weight_hh_l0 has been replaced.*with_parameters"):
        use(lstm)
    lstm.raw = weight  # it is not lost while another attribute holds it
    use(lstm)
    lstm.weight_hh_l0 = vars(lstm).pop("raw")
    use(lstm)


def test_a_parameter_lost_in_a_layer_that_was_added_later_is_an_error():
    model = nn.Module()
    model.out = nn.Linear(2, 2, rng=0)
    model.out.weight = Graph().tanh(model.out.weight)
    with pytest.raises(RuntimeError, match=r"out\.weight has been replaced"):
        model.state_dict()


@pytest.mark.parametrize(
    "box",
    [lambda w: {w}, lambda w: deque([w]), lambda w: SimpleNamespace(w=w), make_dataclass("B", "w")],
)
def test_a_weight_that_a_container_would_hide_is_an_error(box):
    model, weight = nn.Module(), Tensor(1)
    model.box = box(weight)
    with pytest.raises(TypeError, match="neither saved nor trained"):
        model.parameters()
    model.weight = weight
    assert list(model.state_dict()) == ["weight"]


def test_a_parameter_lost_in_a_container_or_added_later_is_loud_too():
    model = nn.Module()
    model.weights = [Tensor(1), Tensor(2)]
    optim.SGD(model)
    model.weights[1] = Graph().tanh(model.weights[1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"weights\.1 has been replaced"):
            model.state_dict()


class Carrying(nn.Module):
    def __init__(self):
        self.w = Tensor([2.0])
        self.state = (Tensor([1.0], requires_grad=False), None)

    def forward(self, g, x):
        self.state = (self.w * self.state[0] + x, None)
        return self.state[0]


@pytest.mark.parametrize(("x", "expected"), [([1], 6), ([[1], [1]], 2)])
def test_a_carried_state_is_saved_and_loads_into_a_new_or_a_used_module(x, expected):
    model, used = Carrying(), Carrying()
    model(Graph(record=False), x)
    kept = used(Graph(record=False), [5])
    used.load_state_dict({"w": [2]})  # a file from before such states were saved
    for other in (Carrying(), used):
        other.load_state_dict(model.state_dict())
        assert other(Graph(record=False), [0]).item() == expected
    assert kept.item() == 7 and model.parameters() == [model.w]


def test_a_state_that_a_new_module_lacks_is_not_saved():
    model = Model()
    model.last = Tensor(np.zeros((2, 4)), requires_grad=False)
    model.parameters()
    assert "last" in model.state_dict()
    assert with_gradients(model).state_dict().keys() == Model().state_dict().keys()
