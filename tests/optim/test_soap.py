import copy
import pickle

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn, optim
from tape.optim import SOAP
from tape.sparse import SparseTensor


def test_it_is_adamw_in_the_axes_that_it_has_found():
    rng, layer = np.random.default_rng(0), nn.Linear(5, 7, rng=0)
    soap = SOAP(layer, lr=0.1, weight_decay=0.2)
    weights = {name: w.data.astype(float) for name, w in layer.named_parameters().items()}
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t in range(1, 71):
        grads = {name: rng.normal(size=w.shape) for name, w in weights.items()}
        layer.weight.grad, layer.bias.grad = grads["weight"], grads["bias"]
        soap.step()
        for name, axes in ("weight", soap.state_dict()["0.axes"]), ("bias", np.eye(7)):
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
    soap = SOAP(layer, lr=0.1, weight_decay=0)
    for _ in range(200):
        layer.weight.grad = (true * scales).T
        soap.step()
    axes, rank = soap.state_dict()["0.axes"], np.count_nonzero(scales)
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

    assert fitted(SOAP) < fitted(optim.Adam) / 10


def test_a_state_without_its_axes_is_refused():
    soap = SOAP(nn.Linear(3, 2, rng=0), lr=0.1, weight_decay=0)
    with pytest.raises(ValueError, match=r"'0.axes' has the shape \(2, 2\)"):
        soap.load_state_dict(soap.state_dict() | {"0.axes": np.eye(2)})


def walk(optimizer, steps, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        for w in optimizer.parameters():
            w.grad = rng.normal(size=w.shape)
        optimizer.step()
    return [w.data.copy() for w in optimizer.parameters()]


def ones(*shapes, kind=Tensor):
    return [kind(np.ones(shape)) for shape in shapes]


def assert_equal(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, np.reshape(b, a.shape), rtol=1e-11, equal_nan=False)


def test_what_is_no_matrix_or_too_wide_gets_adamw():
    shapes = (), (5,), (2, 4), (0, 2), (2, 0)
    settings = {"lr": 0.1, "betas": (0.5, 0.9), "l1_decay": 0.1, "maximize": True}
    soap = SOAP(ones(*shapes), max_precond_dim=3, **settings)
    assert_equal(walk(soap, 5), walk(optim.AdamW(ones(*shapes), **settings), 5))
    assert not any("axes" in key for key in soap.state_dict())


def test_further_axes_count_as_columns_and_the_layout_does_not_matter():
    (strided,) = ones((4, 6))
    strided.data = np.ones((6, 4)).T
    for w in *ones((4, 2, 3)), strided, *ones((4, 6), kind=SparseTensor):
        assert_equal(walk(SOAP(w, 0.1), 9), walk(SOAP(ones((4, 6)), 0.1), 9))


def test_a_sparse_table_moves_as_a_matrix_of_the_rows_that_were_used():
    (table,), rng = ones((5, 3), kind=SparseTensor), np.random.default_rng(0)
    soap = SOAP(table, 0.1, weight_decay=0.5)
    for _ in range(6):
        g = Graph()
        g.backward(g.vdot(g.lookup(table, [1, 3]), rng.normal(size=(2, 3))))
        soap.step()
    expected = np.ones((5, 3))
    expected[[1, 3]] = walk(SOAP(ones((2, 3)), 0.1, weight_decay=0.5), 6)[0]
    table.grad = np.zeros((5, 3))  # no row at all
    soap.step()
    assert_equal([table.data], [expected])


def test_idle_and_frozen_weights_stay_and_a_refused_one_stops_the_whole_step():
    a, idle, frozen, last = weights = ones(*[(2, 2)] * 4)
    soap = SOAP(weights, 0.1)
    a.grad = frozen.grad = last.grad = np.eye(2)
    frozen.requires_grad = last.data.flags.writeable = False
    before = soap.state_dict()
    with pytest.raises(ValueError, match="read-only"):
        soap.step()
    assert_equal([a.data, *soap.state_dict().values()], [idle.data, *before.values()])
    last.data = np.ones((2, 2))
    soap.step()
    assert [(w.data == 1).all() for w in weights] == [False, True, True, False]
    assert not any(w.has_grad for w in weights)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_or_a_saved_state_goes_on_alike(duplicate, tmp_path):
    def make(weights):
        return SOAP([{"params": weights[0], "precondition_frequency": 3}, weights[1]], 0.1)

    soap = make(ones((3, 4), (2, 5)))
    resumed = make(list(map(Tensor, walk(soap, 7))))
    tape.save(tmp_path / "state", soap.state_dict())
    resumed.load_state_dict(tape.load(tmp_path / "state"))
    twin, expected = duplicate(soap), walk(soap, 30, 1)
    assert_equal(walk(twin, 30, 1), expected)
    assert_equal(walk(resumed, 30, 1), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-30, 1e19, 1e30])
def test_an_extreme_gradient_spoils_nothing(size):
    soap = SOAP(w := Tensor(np.ones((3, 3), np.float32)), 0.1)
    w.grad = size * np.tri(3)
    soap.step()
    assert np.isfinite(walk(soap, 4)).all()
    axes = soap.state_dict()["0.axes"]
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-5)


def test_it_follows_a_new_dtype_and_agrees_on_its_axes_at_each_turn():
    layer, turns = nn.Linear(3, 2, rng=0), []
    soap = SOAP(layer, precondition_frequency=6)
    soap.agree = lambda axes: turns.append(axes.dtype) or np.eye(3, dtype=axes.dtype)[::-1]
    walk(soap, 4)
    layer.astype(np.float64)
    walk(soap, 8)
    assert turns == [np.float32] * 3 + [np.float64] * 2
    assert_equal([soap.state_dict()["0.axes"]], [np.eye(3)[::-1]])


def test_a_step_before_backward_is_an_error():
    soap, g = SOAP(w := Tensor(np.ones((2, 2)))), Graph()
    loss = g.sum(g.matmul(w, w))
    walk(soap, 1)
    with pytest.raises(RuntimeError):
        g.backward(loss)
