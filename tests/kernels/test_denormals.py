"""Products take denormal numbers for 0, and leave the CPU as it was."""

import platform

import numpy as np
import pytest

from tape import Graph, Tensor, nn
from tape.kernels import matmul

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="only x86 needs it"
)


def keeps_denormals():
    tiny = np.float32([1e-20]) * np.float32([1e-20])
    return bool((tiny * np.float32([1e20])).item() > 0)


@on_x86
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("rows", [1, 40, 600])
@pytest.mark.parametrize("step", [1, 2], ids=["by our kernels", "by BLAS"])
def test_a_product_makes_no_denormals_and_restores_the_cpu(set_threads, count, rows, step):
    set_threads(count)
    a, b = np.full((max(rows, 40 * (step - 1)), 128), 1e-25, "f"), np.full((128, 256), 1e-16, "f")
    assert not matmul.product(a, b[:, ::step]).any()
    assert matmul.product(a * 1e10, b[:, ::step]) == pytest.approx(128e-31, rel=1e-5, abs=0)
    assert keeps_denormals()
    large = Graph().mul(np.full(1 << 19, 1e-20, "f"), np.full(1 << 19, 1e-20, "f"))
    assert large.data.all()  # in the workers too


@on_x86
def test_saturated_gates_leave_no_denormal_in_a_gradient():
    lstm, rng = nn.LSTM(16, 64, rng=0), np.random.default_rng(0)
    lstm.bias_ih_l0.data = rng.uniform(-100, 100, 256).astype("f")
    g, x = Graph(), Tensor(rng.standard_normal((20, 8, 16), "f"))
    g.backward(g.sum(lstm(g, x)[0]))
    for grad in x.grad, lstm.weight_hh_l0.grad, lstm.weight_ih_l0.grad:
        assert grad.any() and not ((grad != 0) & (abs(grad) < np.finfo("f").tiny)).any()
    assert keeps_denormals()
