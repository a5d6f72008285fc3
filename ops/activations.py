"""Activations. Each keeps its input's shape; the loops are in `tape.kernels.activations`."""

from collections.abc import Callable

import numpy as np

from tape.core import Operand, Tape, Tensor
from tape.kernels import Array
from tape.kernels import activations as kernels
from tape.ops import checks

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def tanh(g: Tape, x: Operand) -> Tensor:
    """tanh x. dx = (1 − y²) ⊙ dy.

    >>> Graph().tanh([0, 100]).data.tolist()
    [0.0, 1.0]
    """
    (x,) = g.operands(x)
    y = kernels.apply(kernels.tanh, x.data)

    def backward(dy: Array) -> None:
        kernels.tanh_backward(y.ravel(), dy.ravel(), x._receive().ravel())

    return g.record("tanh", y, (x,), backward)


def sigmoid(g: Tape, x: Operand) -> Tensor:
    """σ(x) = 1 / (1 + e⁻ˣ). dx = y ⊙ (1 − y) ⊙ dy.

    >>> Graph().sigmoid([-1000, 0, 1000]).data.tolist()
    [0.0, 0.5, 1.0]
    """
    (x,) = g.operands(x)
    y = kernels.apply(kernels.sigmoid, x.data)

    def backward(dy: Array) -> None:
        kernels.sigmoid_backward(y.ravel(), dy.ravel(), x._receive().ravel())

    return g.record("sigmoid", y, (x,), backward)


# A forward kernel, and the backward kernel that takes the slope from the input.
_Kernels = tuple[Callable[..., None], Callable[..., None]]
_LEAKY_RELU = kernels.leaky_relu, kernels.leaky_relu_backward
_ELU = kernels.elu, kernels.elu_backward


def _activation(g: Tape, op: str, x: Operand, pair: _Kernels, *settings: float) -> Tensor:
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        pair[1](x.data.ravel(), dy.ravel(), x._receive().ravel(), *settings)

    return g.record(op, kernels.apply(pair[0], x.data, *settings), (x,), backward)


def alternating_signs(op: str, x: Tensor) -> Array:
    """+1 at the even positions of the last axis, and −1 at the odd."""
    if x.ndim == 0:
        raise ValueError(f"{op}: a scalar has no last axis to alternate along")
    return np.resize(np.array([1, -1], x.dtype), x.shape[-1])


def _bipolar(g: Tape, op: str, x: Operand, pair: _Kernels, *settings: float) -> Tensor:
    """s·f(s·x). As s² = 1, its slope is that of f at s·x."""
    (x,) = g.operands(x)
    signs = alternating_signs(op, x)
    flipped = signs * x.data

    def backward(dy: Array) -> None:
        pair[1](flipped.ravel(), dy.ravel(), x._receive().ravel(), *settings)

    return g.record(op, signs * kernels.apply(pair[0], flipped, *settings), (x,), backward)


def relu(g: Tape, x: Operand) -> Tensor:
    """max(x, 0). The slope is 1 above 0, and 0 at and below it.

    >>> Graph().relu([-1, 2]).data.tolist()
    [0.0, 2.0]
    """
    return _activation(g, "relu", x, _LEAKY_RELU, 0.0)


def leaky_relu(g: Tape, x: Operand, negative_slope: float = 0.01) -> Tensor:
    """x above 0, and negative_slope·x at and below it.

    >>> Graph().leaky_relu([-4, 2], 0.25).data.tolist()
    [-1.0, 2.0]
    """
    slope = checks.setting("leaky_relu", "negative_slope", negative_slope)
    return _activation(g, "leaky_relu", x, _LEAKY_RELU, slope)


def elu(g: Tape, x: Operand, alpha: float = 1.0) -> Tensor:
    """x above 0, and α(eˣ − 1) at and below it, where the slope is α·eˣ.

    >>> Graph().elu([-100, 2]).data.tolist()
    [-1.0, 2.0]
    """
    return _activation(g, "elu", x, _ELU, checks.setting("elu", "alpha", alpha), 1.0)


def selu(g: Tape, x: Operand) -> Tensor:
    """λ·elu(x, α), with λ ≈ 1.0507 and α ≈ 1.6733. The slope at 0 is λα.

    >>> Graph().selu(-100).item()
    -1.758099...
    """
    return _activation(g, "selu", x, _ELU, SELU_ALPHA, SELU_SCALE)


def softplus(g: Tape, x: Operand) -> Tensor:
    """ln(1 + eˣ), without overflow. dx = σ(x) ⊙ dy.

    >>> Graph().softplus([-1000, 1000]).data.tolist()
    [0.0, 1000.0]
    """
    return _activation(g, "softplus", x, (kernels.softplus, kernels.softplus_backward))


def gelu(g: Tape, x: Operand) -> Tensor:
    """x·Φ(x), with Φ the normal distribution function (the erf form). The slope is Φ + x·φ.

    >>> Graph().gelu([0, 10]).data.tolist()
    [0.0, 10.0]
    """
    return _activation(g, "gelu", x, (kernels.gelu, kernels.gelu_backward))


def bipolar_relu(g: Tape, x: Operand) -> Tensor:
    """relu(x) at the even positions of the last axis, and −relu(−x) at the odd.

    >>> Graph().bipolar_relu([1, -2, -3]).data.tolist()
    [1.0, -2.0, 0.0]
    """
    return _bipolar(g, "bipolar_relu", x, _LEAKY_RELU, 0.0)


def bipolar_elu(g: Tape, x: Operand, alpha: float = 1.0) -> Tensor:
    """elu(x) at the even positions of the last axis, and −elu(−x) at the odd.

    >>> Graph().bipolar_elu([100, 100]).data.tolist()
    [100.0, 1.0]
    """
    return _bipolar(g, "bipolar_elu", x, _ELU, checks.setting("bipolar_elu", "alpha", alpha), 1.0)


def bipolar_selu(g: Tape, x: Operand) -> Tensor:
    """selu(x) at the even positions of the last axis, and −selu(−x) at the odd.

    >>> Graph().bipolar_selu([-100, 100]).data.tolist()
    [-1.758099..., 1.758099...]
    """
    return _bipolar(g, "bipolar_selu", x, _ELU, SELU_ALPHA, SELU_SCALE)
