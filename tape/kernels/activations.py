"""Activations and their gradients, entry by entry.

A forward kernel writes `y`. A backward kernel adds to `dx`, and reads whichever of the input and
the output gives the slope more cheaply.
"""

import math
from collections.abc import Callable

import numpy as np

from tape.kernels import Array, elementary
from tape.kernels.jit import kernel
from tape.kernels.vector import lanes, load, select, splat, store


def apply(forward: Callable[..., None], x: Array, *settings: float) -> Array:
    """Run a forward kernel on an array of any shape and strides."""
    y = np.empty(x.shape, x.dtype)
    forward(x.ravel(), y.ravel(), *settings)
    return y


@kernel
def exp(x: Array, y: Array) -> None:
    for i in range(0, x.size, lanes(x)):
        store(y, i, elementary.exp(load(x, i)))


@kernel
def tanh(x: Array, y: Array) -> None:
    for i in range(0, x.size, lanes(x)):
        store(y, i, elementary.tanh(load(x, i)))


@kernel
def tanh_backward(y: Array, dy: Array, dx: Array) -> None:
    for i in range(0, y.size, lanes(y)):
        value = load(y, i)
        store(dx, i, load(dx, i) + (1 - value * value) * load(dy, i))


@kernel
def sigmoid(x: Array, y: Array) -> None:
    for i in range(0, x.size, lanes(x)):
        store(y, i, elementary.sigmoid(load(x, i)))


@kernel
def sigmoid_backward(y: Array, dy: Array, dx: Array) -> None:
    for i in range(0, y.size, lanes(y)):
        value = load(y, i)
        store(dx, i, load(dx, i) + value * (1 - value) * load(dy, i))


@kernel
def leaky_relu(x: Array, y: Array, slope: float) -> None:
    """With a slope of 0 this is relu, which is 0 at −inf too."""
    for i in range(0, x.size, lanes(x)):
        value = load(x, i)
        store(y, i, select(value <= 0, slope * value if slope else splat(x, 0), value))


@kernel
def leaky_relu_backward(x: Array, dy: Array, dx: Array, slope: float) -> None:
    for i in range(0, x.size, lanes(x)):
        value, arriving = load(x, i), load(dy, i)
        below = slope * arriving if slope else splat(x, 0)
        store(dx, i, load(dx, i) + select(value > 0, arriving, select(value <= 0, below, value)))


@kernel
def elu(x: Array, y: Array, alpha: float, scale: float) -> None:
    for i in range(0, x.size, lanes(x)):
        value = load(x, i)
        store(y, i, scale * select(value > 0, value, alpha * elementary.expm1_negative(value)))


@kernel
def elu_backward(x: Array, dy: Array, dx: Array, alpha: float, scale: float) -> None:
    for i in range(0, x.size, lanes(x)):
        value = load(x, i)
        slope = scale * select(value > 0, 1, alpha * elementary.exp(value))
        store(dx, i, load(dx, i) + slope * load(dy, i))


@kernel
def softplus(x: Array, y: Array) -> None:
    for i in range(0, x.size, lanes(x)):
        store(y, i, elementary.softplus(load(x, i)))


@kernel
def softplus_backward(x: Array, dy: Array, dx: Array) -> None:
    for i in range(0, x.size, lanes(x)):
        store(dx, i, load(dx, i) + elementary.sigmoid(load(x, i)) * load(dy, i))


@kernel
def gelu(x: Array, y: Array) -> None:
    """The one scalar activation: it calls the C library's erfc, in float64."""
    for i in range(x.size):
        value = max(np.float64(x[i]), -40.0)  # so that −inf gives 0
        y[i] = value * math.erfc(-value / math.sqrt(2)) / 2


@kernel
def gelu_backward(x: Array, dy: Array, dx: Array) -> None:
    for i in range(x.size):
        value = min(max(np.float64(x[i]), -40.0), 40.0)
        density = math.exp(-value * value / 2) / math.sqrt(2 * math.pi)
        dx[i] += (math.erfc(-value / math.sqrt(2)) / 2 + value * density) * dy[i]
