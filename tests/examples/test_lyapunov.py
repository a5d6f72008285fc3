"""The exponents of a network whose answer is known, and of one that has learnt to add."""

import numpy as np
import pytest

from examples import lyapunov
from tape import nn


def test_at_rest_they_are_the_logarithms_of_the_eigenvalues():
    cell = nn.RNNCell(1, 3, bias=False, rng=0)
    cell.weight_hh.data[...] = [[0.5, 1, 1], [0, -0.9, 1], [0, 0, 0.1]]
    found = lyapunov.exponents(cell, np.zeros((200, 1), np.float32))
    assert found == pytest.approx(np.log([0.9, 0.5, 0.1]), abs=1e-5)


def test_a_network_that_adds_has_one_exponent_near_zero():
    rng = np.random.default_rng(0)
    cell = nn.RNNCell(1, lyapunov.H, rng=rng)
    lyapunov.train(cell, 1500, rng)
    first, second = lyapunov.exponents(cell, np.zeros((300, 1), np.float32))[:2]
    assert abs(first) < 0.05 and second < -0.1
