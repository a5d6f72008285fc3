import math

import numpy as np
import pytest

from tape import Tensor, optim


def with_gradient(grad, dtype=np.float32):
    w = Tensor(np.zeros(np.shape(grad)), dtype=dtype, name="w")
    w.grad = grad
    return w


@pytest.mark.parametrize("size", [1, 15, 16, 17, 255, 256, 257, 100_003])
def test_the_norm_is_joint_and_summed_in_float64(size):
    rng = np.random.default_rng(size)
    params = [with_gradient(rng.normal(size=size)), with_gradient(rng.normal(size=(3, 2)), float)]
    before = np.concatenate([w.grad.ravel() for w in params])
    norm = optim.clip_grad_norm([*params, params[0], Tensor([5])], 0.5)
    assert norm == pytest.approx(math.sqrt(math.fsum(before**2)), rel=1e-13)
    after = np.concatenate([w.grad.ravel() for w in params])
    np.testing.assert_allclose(after, before * 0.5 / norm, rtol=1e-7)


@pytest.mark.parametrize("limit", [5, 6, math.inf])
def test_a_gradient_within_the_limit_is_untouched(limit):
    w = with_gradient([3, 4])
    assert optim.clip_grad_norm([w], limit) == 5
    assert optim.clip_grad_value([w], limit) == 0
    assert w.grad.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [("f4", 1e20, 1), ("f4", 8e37, 1e-10), ("f8", 1e200, 1), ("f8", 1e-200, 1e-201)],
)
def test_squares_neither_overflow_nor_underflow(dtype, size, limit):
    w = with_gradient([3 * size, 4 * size], dtype)
    np.testing.assert_allclose(optim.clip_grad_norm([w], limit), 5 * size, 1e-6)
    np.testing.assert_allclose(w.grad, [0.6 * limit, 0.8 * limit], 1e-6)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_is_an_error_and_nothing_changes(bad):
    params = [with_gradient([30]), with_gradient([bad, 1])]
    with pytest.raises(FloatingPointError, match=r"w of shape \(2,\) is not finite"):
        optim.clip_grad_norm(params, 1)
    np.testing.assert_equal([w.grad for w in params], [[30], [bad, 1]])


def test_clipping_reaches_no_idle_tensor():
    w = Tensor([1.0])
    assert optim.clip_grad_norm([w], 1) == optim.clip_grad_value([w], 1) == 0
    optim.AdamW([w]).step()
    assert w.item() == 1


def test_values_are_clipped_and_counted():
    w = with_gradient([-math.inf, -2, 0.1, 0.05, 7, math.nan] * 7)
    assert optim.clip_grad_value([w, w], 0.1) == 21
    np.testing.assert_equal(w.grad, np.float32([-0.1, -0.1, 0.1, 0.05, 0.1, math.nan] * 7))


@pytest.mark.parametrize("clip", [optim.clip_grad_norm, optim.clip_grad_value])
@pytest.mark.parametrize("limit", [0, -1, math.nan, None])
def test_a_wrong_limit_is_refused(clip, limit):
    with pytest.raises((TypeError, ValueError), match="limit"):
        clip([with_gradient([1])], limit)


def test_a_ratio_of_limit_to_norm_beyond_float64_still_scales():
    w = Tensor(np.zeros(2))
    w.grad = np.array([3e300, 4e300])
    assert optim.clip_grad_norm([w], 5e-40) == pytest.approx(5e300)
    np.testing.assert_allclose(w.grad, [3e-40, 4e-40], 1e-12)
