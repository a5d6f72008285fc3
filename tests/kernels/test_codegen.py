"""Intrinsics: Python that writes its arithmetic into a kernel."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tape.kernels.jit import kernel
from tape.kernels.jit.codegen import intrinsic
from tape.kernels.vector import lanes, load, select, store


@intrinsic
def _bent_cube(x):
    y = x
    for _ in range(2):
        y = y * x
    return select((x > 2) | (x == 0), 1 - y, y / 2)


@kernel
def _apply(x, y):
    for i in range(0, x.size, lanes(x)):
        store(y, i, _bent_cube(load(x, i)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_intrinsic_computes_what_its_python_says(dtype):
    x, y = np.arange(-9, 10, dtype=dtype), np.full(20, 7, dtype)
    _apply(x, y[:-1])
    assert_array_equal(y, [*np.where((x > 2) | (x == 0), 1 - x**3, x**3 / 2), 7])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones(4)[::2], np.ones(2), "C-contiguous"),
        (np.ones(2), np.ones(2, np.float32), "cannot store float64 in an array of float32"),
        (np.ones(2), np.frombuffer(bytes(16)), "read-only"),
    ],
)
def test_arrays_that_vectors_cannot_use_are_refused(x, y, message):
    with pytest.raises(numba.TypingError, match=message):
        _apply(x, y)


def test_python_cannot_call_an_intrinsic():
    with pytest.raises(RuntimeError, match="load can be called only inside a kernel"):
        load(np.ones(3), 0)
