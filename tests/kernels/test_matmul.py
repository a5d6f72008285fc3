"""Each method of multiplying is chosen where it should be, and gives NumPy's result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tape.kernels import matmul

SINGLE = np.dtype(np.float32)


@pytest.mark.parametrize(
    ("a", "b", "in_python", "in_a_program"),
    [
        ((1, 9), (9, 7), "by rows", "by rows"),
        ((3, 300), (300, 300), "by rows", "packed"),
        ((5, 9), (9, 1), "by column", "by column"),
        ((5, 9), (9, 7), "small", "packed"),
        ((5, 0), (0, 7), "small", "small"),
        ((50, 90), (90, 70), "packed", "packed"),
        ((900, 100), (100, 100), "packed on threads", "packed"),
        ((4000, 100), (100, 100), "packed on threads", "packed"),
        ((40_000, 300), (300, 8), "blas on threads", "blas on threads"),
        ((4000, 300), (300, 8), "blas on threads", "packed"),
        ((2, 5, 9), (9, 7), "small", "stack"),
        ((2, 5, 0), (0, 7), "small", "small"),
        ((90, 5, 9), (9, 7), "stack", "stack"),
        ((40, 100, 100), (100, 100), "stack", "stack"),
        ((2, 20_000), (20_000, 3), "in parts", "in parts"),
        ((2, 2, 20_000), (20_000, 3), "in parts", "in parts"),
    ],
)
def test_a_product_takes_its_method(a, b, in_python, in_a_program):
    assert matmul.method(a, b, SINGLE) == in_python
    assert matmul.method(a, b, SINGLE, caller="program") == in_a_program
    rng = np.random.default_rng(0)
    left, right, bias = (rng.integers(-4, 5, shape).astype(SINGLE) for shape in (a, b, b[-1]))
    expected = left @ right
    for matrix in right, np.asfortranarray(right), right.repeat(2, 1)[:, ::2]:
        assert_array_equal(matmul.product(left, matrix), expected, strict=True)
        out = np.empty_like(expected)
        assert matmul.product(left, matrix, out, bias) is out
        assert_array_equal(out, expected + bias)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64, np.float16])
def test_other_dtypes_are_multiplied_as_numpy_does(dtype):
    a, b = np.ones((1, 20_000), dtype), np.ones((20_000, 2), dtype)
    assert_array_equal(matmul.product(a, b), a @ b, strict=True)


def test_a_long_float32_sum_does_not_drift():
    x, matrix = np.full(1 << 21, 0.1, SINGLE), np.ones((1 << 21, 2), SINGLE)
    exact = np.full(2, x.sum(dtype=float))
    matmul.add_vecmat(x, matrix, row := np.zeros(2, SINGLE))
    matmul.add_product(x[None], matrix, rows := np.zeros((1, 2), SINGLE))
    assert_allclose([matmul.linear(x, matrix.T), row, rows[0]], [exact] * 3, rtol=1e-5)
