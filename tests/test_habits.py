"""A habit from PyTorch gets an error that shows our spelling."""

import pytest

from tape import Graph, Tensor, nn


@pytest.mark.parametrize(
    ("owner", "name", "ours"),
    [
        (Tensor(1), "backward", "g.backward(loss)"),
        (Tensor(1), "detach", "g.stop_gradient(t)"),
        (Tensor(1), "numpy", "t.data"),
        (Tensor(1), "requires_grad_", "t.requires_grad = True"),
        (Tensor(1), "view", "t.reshape(shape)"),
        (Tensor(1), "tanh", "g.tanh(t)"),
        (Tensor(1), "to", "dtype="),
        (nn.Module(), "train", "Graph()"),
        (nn.Module(), "eval", "Graph(training=False)"),
        (nn.Module(), "to", "module.astype(dtype)"),
    ],
)
def test_an_attribute_is_missing_and_says_what_to_write(owner, name, ours):
    assert not hasattr(owner, name) and not hasattr(type(owner), name)
    assert not hasattr(type(owner), "__getattr__")
    with pytest.raises(AttributeError) as caught:
        getattr(owner, name)
    assert ours in str(caught.value)


def test_a_forward_without_the_graph_is_explained():
    class Mine(nn.Module):
        def forward(self, x):
            return x

    with pytest.raises(TypeError, match=r"def forward\(self, g, x\)"):
        Mine()(Graph(), Tensor(1))
    with pytest.raises(TypeError, match=r"layer\(g, x\)"):
        Mine()(Tensor(1))


def test_a_module_may_still_use_those_names():
    class Mine(nn.Module):
        def train(self):
            self.training = True

    module = Mine()
    module.train()
    assert module.training


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda g, x: g.softmax(x, dim=0), "softmax: write axis= for dim="),
        (lambda g, x: g.sum(x, 0, keepdim=True), "sum: write keepdims= for keepdim="),
        (lambda g, x: x.mean(dim=0), "axis= and keepdims=, not dim="),
    ],
)
def test_a_keyword_is_answered_with_ours(call, ours):
    with Graph() as g, pytest.raises(TypeError, match=ours):
        call(g, Tensor([1, 2]))


@pytest.mark.parametrize("owner", [Tensor, Tensor(1), nn.Linear(1, 1)])
def test_dir_lists_only_what_is_there(owner):
    assert "zero_grad" in dir(owner)
    assert not {"backward", "cuda", "eval", "to"} & set(dir(owner))
