import numpy as np
import pytest

from tape import Graph, losses, nn, optim
from tape.charrnn.soap import Soap


def test_it_is_adamw_in_the_axes_that_it_has_found():
    rng, layer = np.random.default_rng(0), nn.Linear(5, 7, rng=0)
    soap = Soap(layer, lr=0.1, weight_decay=0.2)
    weights = {name: w.data.astype(float) for name, w in layer.named_parameters().items()}
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t in range(1, 71):
        grads = {name: rng.normal(size=w.shape) for name, w in weights.items()}
        layer.weight.grad, layer.bias.grad = grads["weight"], grads["bias"]
        soap.step()
        for name, axes in ("weight", soap.state_dict()["axes.weight"]), ("bias", np.eye(7)):
            d = grads[name] @ axes
            m = means[name] = 0.75 * means[name] + 0.25 * d
            v = squares[name] = 0.99 * squares[name] + 0.01 * d * d
            move = m / (1 - 0.75**t) / np.sqrt(v / (1 - 0.99**t))
            weights[name] = 0.98 * weights[name] - 0.1 * move @ axes.T
    for name, w in layer.named_parameters().items():
        np.testing.assert_allclose(w.data, weights[name], atol=1e-4)
        assert not w.grad.any()


@pytest.mark.parametrize("scales", [[8, 4, 2, 1], [8, 4, 0, 0], [0, 0, 0, 0]])
def test_the_axes_become_the_eigenvectors_and_stay_orthonormal(scales):
    rng, layer = np.random.default_rng(0), nn.Linear(4, 4, rng=0)
    true = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    soap = Soap(layer, lr=0.1, weight_decay=0)
    for _ in range(200):
        layer.weight.grad = (true * scales).T
        soap.step()
    axes, rank = soap.state_dict()["axes.weight"], np.count_nonzero(scales)
    np.testing.assert_allclose(axes.T @ axes, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(abs(true.T @ axes)[:rank], np.eye(4)[:rank], atol=1e-3)


def test_it_fits_inputs_that_move_together_far_better_than_adam():
    rng = np.random.default_rng(0)
    mixing = np.geomspace(1, 0.01, 12)[:, None] * np.linalg.qr(rng.normal(size=(12, 12)))[0]
    x = np.float32(rng.normal(size=(100, 12)) @ mixing)
    y = x @ np.float32(rng.normal(size=(12, 20)))

    def fitted(build):
        layer = nn.Linear(12, 20, rng=0)
        optimizer = build(layer, lr=0.05, weight_decay=0)
        for step in range(200):
            g = Graph()
            g.backward(loss := losses.mse(g, layer(g, x), y))
            optimizer.lr = 0.05 * (1 - step / 200)
            optimizer.step()
        return loss.item()

    assert fitted(Soap) < fitted(optim.Adam) / 10


def test_a_state_without_its_axes_is_refused():
    soap = Soap(nn.Linear(3, 2, rng=0), lr=0.1, weight_decay=0)
    with pytest.raises(ValueError, match=r"no axes.weight of shape \(3, 3\)"):
        soap.load_state_dict(soap.state_dict() | {"axes.weight": np.eye(2)})
