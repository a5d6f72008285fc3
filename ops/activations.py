"""Activations. Each keeps its input's shape.

A `@formula` is NumPy code that runs as one loop, where NumPy would go over memory once for each
operator. Those whose names end in `_slope` also multiply by dy, and pass a NaN in x on.
"""

from collections.abc import Callable

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op, unary_op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.arithmetic import mul
from tape.tracing import formula, normal_cdf, normal_pdf

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@formula
def _tanh_slope(y: Array, dy: Array) -> Array:
    return (1 - y * y) * dy  # type: ignore[no-any-return]


@unary_op
def tanh(g: Tape, x: Operand) -> Tensor:
    """tanh x. dx = (1 − y²) ⊙ dy.

    >>> Graph().tanh([0, 100]).data.tolist()
    [0.0, 1.0]
    """
    (x,) = g.operands(x)
    y = tracing.tanh(x.array)

    def backward(dy: Array) -> None:
        x.accumulate(_tanh_slope(y, dy), fresh=True)

    return g.record("tanh", y, (x,), backward)


@formula
def _sigmoid_slope(y: Array, dy: Array) -> Array:
    return y * (1 - y) * dy  # type: ignore[no-any-return]


@unary_op
def sigmoid(g: Tape, x: Operand) -> Tensor:
    """σ(x) = 1 / (1 + e⁻ˣ). dx = y ⊙ (1 − y) ⊙ dy.

    >>> Graph().sigmoid([-1000, 0, 1000]).data.tolist()
    [0.0, 0.5, 1.0]
    """
    (x,) = g.operands(x)
    y = tracing.sigmoid(x.array)

    def backward(dy: Array) -> None:
        x.accumulate(_sigmoid_slope(y, dy), fresh=True)

    result = g.record("sigmoid", y, (x,), backward)
    result.logits = "sigmoid", x  # for a loss, since y may have been rounded to 0 or 1
    return result


_relu = formula(lambda x: np.where(x <= 0, 0, x))
_relu_slope = formula(lambda x, dy: np.where(np.isnan(x), x, np.where(x > 0, dy, 0)))


@unary_op
def relu(g: Tape, x: Operand) -> Tensor:
    """max(x, 0). The slope is 1 above 0, and 0 at and below it.

    >>> Graph().relu([-1, 2]).data.tolist()
    [0.0, 2.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_relu_slope(x.array, dy), fresh=True)

    return g.record("relu", _relu(x.array), (x,), backward)


_leaky_relu = formula(lambda x, a: np.where(x <= 0, np.where(a == 0, 0, a * x), x))  # not 0·inf
_leaky_relu_slope = formula(
    lambda x, dy, a: np.where(x > 0, dy, np.where(x <= 0, np.where(a == 0, 0, a * dy), x))
)


@op
def leaky_relu(g: Tape, x: Operand, negative_slope: float = 0.01) -> Tensor:
    """x above 0, and negative_slope·x at and below it.

    >>> Graph().leaky_relu([-4, 2], 0.25).data.tolist()
    [-1.0, 2.0]
    """
    (x,) = g.operands(x)
    negative_slope = checks.setting("leaky_relu", "negative_slope", negative_slope)

    def backward(dy: Array) -> None:
        x.accumulate(_leaky_relu_slope(x.array, dy, negative_slope), fresh=True)

    return g.record("leaky_relu", _leaky_relu(x.array, negative_slope), (x,), backward)


_elu = formula(lambda x, a, scale: scale * np.where(x > 0, x, a * np.expm1(np.minimum(x, 0))))
_elu_slope = formula(
    lambda x, dy, a, scale: scale * np.where(x > 0, 1, a * np.exp(np.minimum(x, 0))) * dy
)


@op
def elu(g: Tape, x: Operand, alpha: float = 1.0) -> Tensor:
    """x above 0, and α(eˣ − 1) at and below it, where the slope is α·eˣ.

    >>> Graph().elu([-100, 2]).data.tolist()
    [-1.0, 2.0]
    """
    (x,) = g.operands(x)
    alpha = checks.setting("elu", "alpha", alpha)

    def backward(dy: Array) -> None:
        x.accumulate(_elu_slope(x.array, dy, alpha, 1.0), fresh=True)

    return g.record("elu", _elu(x.array, alpha, 1.0), (x,), backward)


@unary_op
def selu(g: Tape, x: Operand) -> Tensor:
    """λ·elu(x, α), with λ ≈ 1.0507 and α ≈ 1.6733. The slope at 0 is λα.

    >>> Graph().selu(-100).item()
    -1.758099...
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_elu_slope(x.array, dy, SELU_ALPHA, SELU_SCALE), fresh=True)

    return g.record("selu", _elu(x.array, SELU_ALPHA, SELU_SCALE), (x,), backward)


_softplus_slope = formula(lambda x, dy: tracing.sigmoid(x) * dy)


@unary_op
def softplus(g: Tape, x: Operand) -> Tensor:
    """ln(1 + eˣ), without overflow. dx = σ(x) ⊙ dy.

    >>> Graph().softplus([-1000, 1000]).data.tolist()
    [0.0, 1000.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_softplus_slope(x.array, dy), fresh=True)

    return g.record("softplus", tracing.softplus(x.array), (x,), backward)


_log_sigmoid = formula(lambda x: -tracing.softplus(-x))
_log_sigmoid_slope = formula(lambda x, dy: tracing.sigmoid(-x) * dy)


@unary_op
def log_sigmoid(g: Tape, x: Operand) -> Tensor:
    """ln σ(x), without overflow. dx = σ(−x) ⊙ dy.

    >>> Graph().log_sigmoid([-1000, 1000]).data.tolist()
    [-1000.0, -0.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_log_sigmoid_slope(x.array, dy), fresh=True)

    return g.record("log_sigmoid", _log_sigmoid(x.array), (x,), backward)


@formula
def _silu(x: Array) -> Array:
    return np.maximum(x, -800) * tracing.sigmoid(x)  # so that −inf gives 0


@formula
def _silu_slope(x: Array, dy: Array) -> Array:
    gate = tracing.sigmoid(x)
    return gate * (1 + np.minimum(np.maximum(x, -800), 800) * (1 - gate)) * dy  # type: ignore[no-any-return]


@unary_op
def silu(g: Tape, x: Operand) -> Tensor:
    """x·σ(x). The slope is σ(x)·(1 + x·(1 − σ(x))).

    >>> Graph().silu([0, 100]).data.tolist()
    [0.0, 100.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_silu_slope(x.array, dy), fresh=True)

    return g.record("silu", _silu(x.array), (x,), backward)


@formula
def _gelu(x: Array) -> Array:
    return np.maximum(x, -40) * normal_cdf(x)  # so that −inf gives 0


@formula
def _gelu_slope(x: Array, dy: Array) -> Array:
    z = np.minimum(np.maximum(x, -40), 40)
    return (normal_cdf(z) + z * normal_pdf(z)) * dy  # type: ignore[no-any-return]


@unary_op
def gelu(g: Tape, x: Operand) -> Tensor:
    """x·Φ(x), with Φ the normal distribution function (the erf form). The slope is Φ + x·φ.

    >>> Graph().gelu([0, 10]).data.tolist()
    [0.0, 10.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_gelu_slope(x.array, dy), fresh=True)

    return g.record("gelu", _gelu(x.array), (x,), backward)


def _bipolar(g: Tape, name: str, x: Operand, f: Callable[..., Tensor], *settings: float) -> Tensor:
    """s·f(s·x), with s = +1, −1, +1, ..."""
    (x,) = g.operands(x)
    if x.ndim == 0:
        raise ValueError(f"{name}: a scalar has no last axis to alternate along")
    signs = 1 - tracing.arange(x.shape[-1]) % 2 * 2
    return mul(g, signs, f(g, mul(g, signs, x), *settings))


@unary_op
def bipolar_relu(g: Tape, x: Operand) -> Tensor:
    """relu(x) at the even positions of the last axis, and −relu(−x) at the odd.

    >>> Graph().bipolar_relu([1, -2, -3]).data.tolist()
    [1.0, -2.0, 0.0]
    """
    return _bipolar(g, "bipolar_relu", x, relu)


@op
def bipolar_elu(g: Tape, x: Operand, alpha: float = 1.0) -> Tensor:
    """elu(x) at the even positions of the last axis, and −elu(−x) at the odd.

    >>> Graph().bipolar_elu([100, 100]).data.tolist()
    [100.0, 1.0]
    """
    return _bipolar(g, "bipolar_elu", x, elu, checks.setting("bipolar_elu", "alpha", alpha))


@unary_op
def bipolar_selu(g: Tape, x: Operand) -> Tensor:
    """selu(x) at the even positions of the last axis, and −selu(−x) at the odd.

    >>> Graph().bipolar_selu([-100, 100]).data.tolist()
    [-1.758099..., 1.758099...]
    """
    return _bipolar(g, "bipolar_selu", x, selu)
