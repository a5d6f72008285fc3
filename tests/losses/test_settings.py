"""The arguments that `huber`, `quantile` and `gaussian_nll` have beside those of every loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, losses
from tests.losses.table import value_and_gradient


def test_each_output_is_best_at_its_own_quantile():
    y, levels = np.random.default_rng(0).exponential(size=101), [0.1, 0.5, 0.9]
    targets = np.repeat(y[:, None], 3, 1)
    totals = [
        losses.quantile(Graph(), np.full((101, 3), a), targets, levels, reduction="none").data.sum(
            0
        )
        for a in y
    ]
    assert_allclose(y[np.argmin(totals, 0)], np.quantile(y, levels))


@pytest.mark.filterwarnings("error")
def test_hubers_slope_is_bounded_also_at_the_joint_and_far_out():
    a = [-1e30, -2, 0, 1, 2, 1e30]
    value, slope = value_and_gradient(
        losses.huber, a, [0] * 6, np.float32, delta=2, reduction="none"
    )
    assert_allclose(value, [2e30, 2, 0, 0.5, 2, 2e30], rtol=1e-6)
    assert slope.tolist() == [-2, -2, 0, 1, 2, 2]


@pytest.mark.filterwarnings("error")
def test_a_variance_has_a_floor_and_may_be_anything_under_the_mask():
    g, v = Graph(), Tensor(np.array([0, 4, np.nan, -1]))
    terms = losses.gaussian_nll(g, [1] * 4, [0] * 4, v, eps=1, mask=[1, 1, 0, 0], reduction="none")
    g.backward(g.sum(terms))
    assert_allclose(terms.data, [0.5, np.log(2) + 1 / 8, 0, 0])
    assert_allclose(v.grad, [0, 1 / 8 - 1 / 32, 0, 0])


@pytest.mark.parametrize("loss", [losses.huber, losses.quantile, losses.gaussian_nll])
def test_a_setting_may_change_between_compiled_calls(loss):
    step, a, y = tape.compile(loss, strict=True), Tensor([1.0, -3.0]), np.zeros(2)
    for setting in 0.25, 0.75:
        assert step(a, y, setting).item() == pytest.approx(loss(Graph(), a, y, setting).item())


@pytest.mark.parametrize(
    ("loss", "setting", "message"),
    [
        (losses.huber, 0, "huber: the delta must be finite and above 0"),
        (losses.huber, [1, 2], r"huber: the delta has shape \(2,\)"),
        (losses.quantile, 90, "quantile: the quantile q must be between 0 and 1"),
        (losses.gaussian_nll, -1, "gaussian_nll: the variance must be non-negative"),
        (losses.gaussian_nll, [1, 1, 1], r"gaussian_nll: the variance has shape \(3,\)"),
        (losses.gaussian_nll, np.ones((2, 2)), "gaussian_nll: .*shape"),
    ],
)
def test_a_wrong_setting_is_named(loss, setting, message):
    with pytest.raises(ValueError, match=message):
        loss(Graph(), np.ones((2, 3)), np.ones((2, 3)), setting)
