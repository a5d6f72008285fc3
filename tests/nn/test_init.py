import numpy as np
import pytest

from tape import Graph, Tensor, nn
from tape.nn import init
from tests.nn.comparing import random


@pytest.mark.parametrize(
    ("initialise", "args", "mean", "std"),
    [
        (init.normal, (3, 2), 3, 2),
        (init.uniform, (-1, 5), 2, 6 / 12**0.5),
        (init.xavier_normal, (2,), 0, 2 * (2 / 400) ** 0.5),
        (init.xavier_uniform, (), 0, (2 / 400) ** 0.5),
    ],
)
def test_values_are_written_in_place_with_the_right_mean_and_spread(initialise, args, mean, std):
    weight = Tensor(np.zeros((30, 70, 4), np.float32))
    array = weight.data
    assert initialise(weight, *args, rng=0) is weight and weight.data is array
    assert array.mean() == pytest.approx(mean, abs=0.05 * std)
    assert array.std() == pytest.approx(std, rel=0.03)
    np.testing.assert_array_equal(array.copy(), initialise(weight, *args, rng=0).data)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (5, 5), (4, 2, 3)])
def test_orthogonal_has_every_singular_value_at_the_gain(shape):
    weight = init.orthogonal(Tensor(np.zeros(shape)), 2, rng=0).data.reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 2)


def test_orthogonal_blocks_are_each_orthogonal_and_favour_no_sign():
    blocks = init.orthogonal(Tensor(np.zeros((600, 3))), blocks=200, rng=0).data.reshape(-1, 3, 3)
    np.testing.assert_allclose(blocks @ blocks.swapaxes(1, 2), [np.eye(3)] * 200, atol=1e-12)
    assert abs(blocks.mean(0)).max() < 0.15


class Deep(nn.Module):
    """Its layers are declared in the opposite order to their use."""

    def __init__(self):
        self.layers = [nn.Linear(8, 8, rng=0) for _ in range(5)] + [nn.Conv1d(3, 8, 2, rng=0)]
        self.unused = nn.Linear(2, 2, rng=0)

    def forward(self, g, x):
        outputs = []
        for layer in reversed(self.layers):
            outputs.append(layer(g, x))
            x = g.relu(outputs[-1])
        return outputs


def test_lsuv_gives_each_layers_output_unit_variance():
    model, x = Deep(), 30 * random((20, 5, 3))
    model.layers[2].weight.requires_grad = False
    assert init.lsuv(model, x, rng=0) is model
    variances = [y.data.var() for y in model(Graph(), x)]
    np.testing.assert_allclose(np.delete(variances, 3), 1, atol=0.01)
    np.testing.assert_equal(model.layers[2].state_dict(), Deep().layers[2].state_dict())
    np.testing.assert_equal(model.unused.state_dict(), Deep().unused.state_dict())


def test_lsuv_on_a_dead_input_names_the_layer_and_restores_the_weights():
    model = Deep()
    with pytest.raises(ValueError, match=r"layers\.5 has variance 0"):
        init.lsuv(model, np.zeros((20, 5, 3)))
    np.testing.assert_equal(model.state_dict(), Deep().state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: init.normal(w, std=-1), "std"),
        (lambda w: init.uniform(w, 2, 1), "high"),
        (lambda w: init.normal(w.data), "takes a parameter"),
        (lambda w: init.normal(Graph().neg(w)), "an op's result"),
        (lambda w: init.xavier_normal(Tensor([1])), "takes a matrix"),
        (lambda w: init.orthogonal(w, blocks=2), "3 rows into 2"),
        (lambda w: init.lsuv(nn.LayerNorm(3), w), "no Linear or Conv1d"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    weight = Tensor(np.ones((3, 3), np.float32))
    with pytest.raises((TypeError, ValueError), match=message):
        call(weight)
    assert (weight.data == 1).all()
