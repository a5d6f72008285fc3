"""Values and gradients worked by hand, most at inputs where other libraries go wrong."""

from functools import partial
from math import e, inf, log, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tape import Graph, Tensor, losses
from tests.losses.table import value_and_gradient

pytestmark = pytest.mark.filterwarnings("error")

LN2 = log(2)
bce = partial(losses.binary_cross_entropy, from_logits=True)
bce_on_probabilities = partial(losses.binary_cross_entropy, from_logits=False)
ce = losses.cross_entropy


def l2_after_softmax(g, z, y, **options):
    return losses.l2(g, g.softmax(z), y, **options)


# loss, prediction, target, mask; then the sum of the terms, and its gradient
# fmt: off
ROWS = {
    "a per-output mask reaches all logits of a softmax":
        (l2_after_softmax, [0, 0], [0, 0], [1, 0], 0.25, [0.25, -0.25]),
    "l2 applies a fractional mask once":
        (losses.l2, [1, 1], [0, 0], [0.5, 1], 1.5, [1, 2]),
    "squared_hinge applies a fractional mask once":
        (losses.squared_hinge, [0, 0], [1, 1], [0.5, 1], 1.5, [-1, -2]),
    "l2 ignores NaN under a mask":
        (losses.l2, [1, 2], [0, nan], [1, 0], 1, [2, 0]),
    "mape ignores a target of 0 under a mask":
        (losses.mape, [1, 2], [0, 1], [0, 1], 100, [0, 100]),
    "mape of a negative target":
        (losses.mape, [-1], [-4], None, 75, [25]),
    "msle":
        (losses.msle, [e**2 - 1, 0], [0, 0], None, 4, [4 / e**2, 0]),
    "mae has slope 0 at the kink":
        (losses.mae, [1, 2, 3], [2, 2, 2], None, 2, [-1, 0, 1]),
    "hinge has slope 0 on the margin":
        (losses.hinge, [1, 0.5, 0.5, 3], [1, 1, -1, 1], None, 2, [0, -1, 1, 0]),
    "wasserstein":
        (losses.wasserstein, [3, 5], [1, -1], None, -2, [1, -1]),
    "poisson takes 0 ln 0 as 0":
        (losses.poisson, [0, 1], [0, 3], None, 1, [1, -2]),
    "kl_divergence takes 0 ln 0 as 0":
        (losses.kl_divergence, [1, 0], [1, 0], None, 0, [-1, 0]),
    "cosine_proximity of a short vector":
        (losses.cosine_proximity, [0, 0.001], [1, 0], None, 0, [-1000, 0]),
    "cosine_proximity of a zero prediction":
        (losses.cosine_proximity, [0, 0], [1, 0], None, 0, [-1e8, 0]),
    "cosine_proximity of a zero target":
        (losses.cosine_proximity, [3, 4], [0, 0], None, 0, [0, 0]),
    "binary_cross_entropy far on the wrong side":
        (bce, [-20], [1], None, 20, [-1]),
    "binary_cross_entropy at logit 0, label 0":
        (bce, [0], [0], None, LN2, [0.5]),
    "binary_cross_entropy at logit 0, label 1":
        (bce, [0], [1], None, LN2, [-0.5]),
    "binary_cross_entropy keeps a tiny loss":
        (bce, [20, -20], [1, 0], None, 2 * e**-20, [-(e**-20), e**-20]),
    "binary_cross_entropy of infinite logits that are right":
        (bce, [inf, -inf], [1, 0], None, 0, [0, 0]),
    "binary_cross_entropy of an infinite logit that is wrong":
        (bce, [-inf], [1], None, inf, [-1]),
    "binary_cross_entropy with an eps clips probabilities at both ends":
        (partial(bce_on_probabilities, eps=1e-7), [0, 1], [1, 0], None, -2 * log(1e-7), [0, 0]),
    "an eps too small to subtract from 1 still clips":
        (partial(bce_on_probabilities, eps=1e-20), [1], [0], None, -log(1e-20), [0]),
    "cross_entropy with an eps clips probabilities":
        (partial(ce, from_logits=False, eps=1e-7), [0, 1], 0, None, -log(1e-7), [0, 0]),
    "cross_entropy keeps the gradient of a tiny probability":
        (partial(ce, from_logits=False), [1e-30, 1], 0, None, -log(1e-30), [-1e30, 0]),
    "binary_cross_entropy keeps the gradient of a certainty that is right":
        (bce_on_probabilities, [0, 1], [0, 1], None, 0, [1, -1]),
    "cross_entropy does not clip logits":
        (ce, [0, 200], 0, None, 200, [-1, 1]),
    "cross_entropy with a dense target does not overflow":
        (ce, [0, 200], [0, 1], None, 0, [0, 0]),
    "cross_entropy with a row sum of 2":
        (ce, [0, 0], [1, 1], None, 2 * LN2, [0, 0]),
    "cross_entropy with a row sum of 0":
        (ce, [0, 0], [0, 0], None, 0, [0, 0]),
    "cross_entropy takes the softmax of the last axis alone":
        (ce, [[[0, 0], [0, 0]]], [[[1, 0], [1, 0]]], None, 2 * LN2, [[[-0.5, 0.5], [-0.5, 0.5]]]),
    "cross_entropy with an ignored row of -inf":
        (ce, [[0, 0], [-inf, -inf]], [0, 0], [1, 0], LN2, [[-0.5, 0.5], [0, 0]]),
    "cross_entropy with a banned class":
        (ce, [0, -inf, 0], [1, 0, 0], None, LN2, [-0.5, 0, 0.5]),
    "cross_entropy with weights and a banned class":
        (partial(ce, weights=[2, 1, 1]), [0, -inf, 0], 0, None, 2 * LN2, [-1, 0, 1]),
    "cross_entropy smooths before it weighs":
        (partial(ce, weights=[4, 8], label_smoothing=0.5), [0, 0], 0, None, 5 * LN2, [-0.5, 0.5]),
}
# fmt: on


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", ROWS)
def test_value_and_gradient(row, dtype):
    loss, a, y, mask, value, gradient = ROWS[row]
    found = value_and_gradient(loss, a, y, dtype, mask=mask, reduction="sum")
    assert_allclose(found[0], value, rtol=1e-6, atol=1e-30)
    assert_allclose(found[1], gradient, rtol=1e-6, atol=1e-30)


def test_gaussian_kl_has_the_true_gradient_for_mean_and_log_variance():
    g, mean, log_variance = Graph(), Tensor([2, 0]), Tensor([0, 1])
    loss = losses.gaussian_kl(g, mean, log_variance, reduction="sum")
    g.backward(loss)
    assert_allclose(loss.item(), 2.359141, rtol=1e-6)
    assert_allclose(mean.grad, [2, 0])
    assert_allclose(log_variance.grad, [0, 0.859141], rtol=1e-6)


def test_a_scaled_loss_scales_the_gradients_of_prediction_and_target():
    g, a, y = Graph(), Tensor([1, 3]), Tensor([0, 0])
    g.backward(g.mul(0.5, losses.mse(g, a, y)))
    assert a.grad.tolist() == [0.5, 1.5]
    assert y.grad.tolist() == [-0.5, -1.5]


def test_wasserstein_leaves_the_labels_under_a_per_output_mask():
    labels = np.array([[1, -1]], np.float32)
    loss = losses.wasserstein(Graph(), Tensor([[3, 5]]), labels, mask=[[0, 1]], reduction="sum")
    assert loss.item() == -5
    assert labels.tolist() == [[1, -1]]


def test_a_hard_binary_target_that_is_a_tensor_gets_minus_the_logit():
    g, y = Graph(), Tensor([0, 1], dtype=float)
    g.backward(bce(g, [3, -2], y, reduction="sum"))
    assert_allclose(y.grad, [-3, 2])


def test_a_list_of_logits_meets_a_float64_target_at_full_precision():
    loss = ce(Graph(), [0.1, 0], Tensor([0, 1], dtype=float))
    assert_allclose(loss.item(), log(1 + e**0.1), rtol=1e-14)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_cross_entropy_on_labels_records_the_fused_op_and_at_most_one_more(reduction):
    one, many = Graph(), Graph()
    ce(one, Tensor([1, 2]), 0, reduction=reduction)
    ce(many, Tensor([[1, 2], [3, 4]]), [0, 1], reduction=reduction)
    assert [entry.name for entry in one] == ["softmax_cross_entropy"]
    assert [entry.name for entry in many] == ["softmax_cross_entropy", reduction]
